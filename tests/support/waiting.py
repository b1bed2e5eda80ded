import time


def until(condition, seconds=120, detail=lambda: ""):
    """The condition's value, once it is true."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s\n{detail()}"
        time.sleep(0.1)
    return value
