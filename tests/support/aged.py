"""Makes a run that has saved its first step look as if it had gone on for long."""

from unbroken.checkpoint.format import MANIFEST, encode_manifest, folder_of
from unbroken.storage import in_parallel
from unbroken.tracking import journal
from unbroken.tracking.events import event_line
from unbroken.tracking.metrics import Metrics


def age(run_dir, steps, checkpoints):
    """Give it that many steps, kept checkpoints with the first one's tensors, and events for a save every 100 steps."""
    first = run_dir.latest()
    kept = list(range(steps // checkpoints, steps + 1, steps // checkpoints))
    shards = {file.name: (first.folder / file.name).read_bytes() for file in first.manifest.files}

    def keep(step):
        progress = first.manifest.progress | {"step": step, "lasting_steps": [each for each in kept if each <= step]}
        manifest = first.manifest.model_copy(update={"step": step, "progress": progress})
        for name, data in (shards | {MANIFEST: encode_manifest(manifest)}).items():
            (folder_of(run_dir.checkpoints, step) / name).write_bytes(data)

    in_parallel(keep, kept)
    (line,) = Metrics(run_dir.root).recent(1)
    rest = journal.encode({name: value for name, value in line.items() if name != "step"})[1:]
    lines = [b'{"step": %d, %s' % (step, rest) for step in range(1, steps + 1)]
    if run_dir.root.is_local:
        (run_dir.root / "metrics.jsonl").write_bytes(b"".join(lines))
    else:
        each = journal.SEGMENT_BYTES // len(lines[0])

        def segment(start):
            file = run_dir.root / f"metrics/000002-000000001-{start // each:06d}.jsonl"
            file.write_bytes(b"".join(lines[start : start + each]))

        in_parallel(segment, range(0, steps, each))
    events = run_dir.events.journal()
    for step in range(100, steps + 1, 100):
        events.append(event_line("old", "stall", {"step": step, "seconds": 0.1}))
        events.append(event_line("old", "save", {"step": step, "save_seconds": 1.0}))
    events.sync()
    events.close()
