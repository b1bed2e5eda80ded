"""Trains a model that is in memory on a list of rows, then scores and exports it. Run it again to continue it."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import unbroken

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUN = "runs/in-memory"


def chat(number: int) -> dict:
    question = {"role": "user", "content": f"What is {number} doubled?"}
    return {"messages": [question, {"role": "assistant", "content": f"It is {2 * number}."}]}


def main() -> None:
    unbroken.train(
        unbroken.load_config({"run_dir": RUN, "train": {"batch_size": 4, "max_steps": 5}}),
        model=AutoModelForCausalLM.from_pretrained(NAME),
        tokenizer=AutoTokenizer.from_pretrained(NAME),
        train_data=[chat(number) for number in range(20)],  # or a datasets.Dataset
        on_step=lambda metrics: print(metrics["step"], metrics["loss"]),
    )
    print("Last loss:", unbroken.read_metrics(RUN)[-1]["loss"])
    print("Held out:", unbroken.evaluate(RUN, [chat(number) for number in range(20, 24)]))
    print("In bf16:", unbroken.export(RUN, dtype="bf16"))


if __name__ == "__main__":
    main()
