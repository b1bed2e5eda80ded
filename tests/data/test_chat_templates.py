"""The three invariants, under every template within reach. Each text is a word of its own, so the oracle just looks."""

import itertools
import json
import random
import re

import pytest

from tests.support.prepared import chat, prepared_rows, target_text
from tests.support.templates import QUIRKS, real_templates, tokenizer_for
from unbroken.data.example import Example
from unbroken.data.messages import messages_of
from unbroken.data.render import ChatRendering, Renderer, Rendering, stops_of
from unbroken.data.rows import Conversation, Prompted

TEMPLATES = real_templates() | QUIRKS
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "GIVEN0"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "GIVEN0 " * 5, "parameters": SCHEMA}}]


def conversation(rng, tools, thinks):
    """All that is given holds GIVEN, and replies hold SAID, ARG and THOUGHT, each with a number."""
    numbers = itertools.count(1)

    def word(kind):
        return rng.choice(["{}", "{} and <more>", "so:\n\n{}.", " {} é\n"]).format(f"{kind}{next(numbers)}x")

    def reply(content, **fields):
        if thinks == "field":
            fields["reasoning_content"] = word("THOUGHT")
        elif thinks:
            content = f"<think>\n{word('THOUGHT')}\n</think>\n\n{content}"
        return {"role": "assistant", "content": content, **fields}

    messages = [{"role": "system", "content": word("GIVEN")}] * rng.randrange(2)
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": word("GIVEN")})
        for _ in range(rng.randint(1, 2) if tools else 0):
            ids = [f"call_{next(numbers)}" for _ in range(rng.choice([1, 1, 2]))]
            calls = [
                {"id": id_, "function": {"name": "tide", "arguments": {"port": f"ARG{next(numbers)}x"}}} for id_ in ids
            ]
            messages.append(reply("", tool_calls=calls))
            messages += [{"role": "tool", "tool_call_id": id_, "content": word("GIVEN")} for id_ in ids]
        messages.append(reply(word("SAID")))
    return messages


def stretches(stored, tokenizer):
    """Each run of targets, as its text and its last token."""
    example = Example(0, None, stored)
    flagged = zip(example.tokens.tolist(), example.targets.tolist(), strict=True)
    runs = ([token for token, _ in run] for flag, run in itertools.groupby(flagged, lambda pair: pair[1]) if flag)
    return [(tokenizer.decode(run), tokenizer.decode(run[-1:])) for run in runs]


def violations(messages, examples, notes, tokenizer, stops):
    runs = [run for example in examples for run in stretches(example.stored, tokenizer)]
    targets = "".join(text for text, _ in runs)
    reported = " ".join(notes)
    if "GIVEN" in targets:
        yield "something given is a target"
    for word in re.findall(r"(?:SAID|ARG|THOUGHT)\d+x", json.dumps(messages)):
        is_excused = word.startswith("THOUGHT") and "reasoning" in reported
        if targets.count(word) != 1 and not (is_excused and word not in targets):
            yield f"{word} is trained {targets.count(word)} times"
    if any(last not in stops for _, last in runs) and "no token that stops" not in reported:
        yield "a reply does not stop"
    if re.search(r"(^|[>\n])(assistant|model)\n", targets) and "generation %}" not in tokenizer.chat_template:
        yield "a header is a target"


@pytest.mark.parametrize("part", range(4))
@pytest.mark.slow
def test_the_invariants_hold_or_are_reported_under_every_template(part):
    found = []
    for name, template in list(TEMPLATES.items())[part::4]:
        tokenizer, rng = tokenizer_for(template), random.Random(name)
        stops = stops_of(tokenizer, ()).all
        together, apart = (
            Renderer(tokenizer, Rendering("causal", 10**5, chats=ChatRendering(s))) for s in (False, True)
        )
        pairs = Renderer(tokenizer, Rendering("unpaired", 10**5))
        for tools, thinks in itertools.product((False, True), (None, "field", "inline")):
            messages = messages_of(conversation(rng, tools, thinks), "messages", set())
            arguments = {"tools": TOOLS if tools else None}
            cut = max(turn for turn, message in enumerate(messages) if message["role"] == "user") + 1
            cases = {
                "together": (together, Conversation(messages, arguments), messages),
                "apart": (apart, Conversation(messages, arguments), messages),
                "kto": (pairs, Prompted(messages[:cut], (messages[cut:],), True, arguments), messages[cut:]),
            }
            for mode, (renderer, row, trained) in cases.items():
                notes = set()
                try:
                    problems = list(violations(trained, renderer.row(row, notes), notes, tokenizer, stops))
                except Exception as error:
                    problems = [repr(error)]
                if mode == "apart":  # the setting that the notes advise must cure them
                    problems += [note for note in notes if "split_turns" in note]
                if (
                    name == "diffusion_gemma" and tools
                ):  # after a result it prompts with nothing, so the model writes it
                    problems = [problem for problem in problems if problem != "a header is a target"]
                found += [f"{name} {tools=} {thinks=} {mode}: {problem}" for problem in problems[:1]]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("name", "after_text", "after_calls"),
    [
        ("qwen3", "<|im_end|>", "<|im_end|>"),
        ("llama3_1", "<|eot_id|>", "<|eot_id|>"),
        ("gptoss", "<|return|>", "<|call|>"),
        ("glm4moe", "<|user|>", "<|observation|>"),
        ("gemma3", "<end_of_turn>", "<end_of_turn>"),
        ("gemma4", "<turn|>", "<|tool_response>"),
        ("phi3", "<|end|>", "<|end|>"),
        ("mistral", "<|eos|>", "<|eos|>"),
    ],
)
def test_a_templates_stops_are_those_that_its_models_publish(name, after_text, after_calls):
    stops = stops_of(tokenizer_for(TEMPLATES[name]), ())
    assert (stops.after_text, stops.after_calls) == (after_text, after_calls)


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": '{"port": "north"}'}}]}
TOOL = [*chat("When?"), CALL, {"role": "tool", "content": "12:04"}, {"role": "assistant", "content": "Noon."}]
WRITTEN = '{"name": "tide", "arguments": {"port": "north"}}'
THOUGHTS = [m | {"reasoning_content": f"So {m['content']}"} if n % 2 else m for n, m in enumerate(chat(*"a1b2"))]
BRIEF = [{"role": "system", "content": "Be brief."}, *chat("Coal?")]


def trained(folder, quirk, row, *arguments, **options):
    tokenizer = tokenizer_for(QUIRKS[quirk])
    dataset = prepared_rows(folder, [row], tokenizer, *arguments, **options)
    return [target_text(dataset.read(index), tokenizer) for index in range(len(dataset))], dataset, tokenizer


@pytest.mark.parametrize(
    ("quirk", "row", "targets"),
    [
        ("role_stops", {"messages": chat(*"a1b2")}, "1<|user|>2<|user|>"),
        ("role_stops", {"messages": TOOL[:2]}, f"{WRITTEN}<|tool|>"),
        ("checks_order", {"messages": TOOL}, f"{WRITTEN}<|end|>Noon.<|end|>"),
        ("checks_order", {"prompt": TOOL[:1], "completion": TOOL[1:]}, f"{WRITTEN}<|end|>Noon.<|end|>"),
        ("text_arguments", {"messages": TOOL}, 'tide {"port": "north"}<|end|>Noon.<|end|>'),
        ("results_in_turn", {"messages": TOOL}, f"{WRITTEN}<|result|>Noon.<|end|>"),
        ("cuts_thoughts", {"messages": chat("a", "<think>\nHm.\n</think>\n\n42.")}, "\nHm.\n</think>\n\n42.<|end|>"),
        ("parts_only", {"messages": chat(*"a1b2")}, "1<|end|>2<|end|>"),
        ("no_markers", {"messages": chat("a", "1")}, " 1<|eos|>"),
        ("tagged", {"messages": chat("a", "1")}, "<|assistant|>1<|end|>"),
        ("checks_order", {"messages": [*chat("a"), chat("a", "1")[1] | {"loss": False}, *chat("b", "2")]}, "2<|end|>"),
    ],
)
def test_each_quirk_gives_exactly_its_replies(tmp_path, quirk, row, targets):
    found, dataset, _ = trained(tmp_path, quirk, row)
    assert (found, list(dataset.stats.notes)) == ([targets], [])


def test_dropped_reasoning_is_counted_and_shown_and_the_advised_setting_trains_it(tmp_path):
    from unbroken.data.report import warnings

    found, dataset, _ = trained(tmp_path, "last_thought", {"messages": THOUGHTS})
    assert found == ["1<|end|><think>So 2</think>2<|end|>"]
    (warning,) = warnings(dataset.stats)
    assert re.match(
        r"1 rows lose the reasoning of earlier.*split_turns=true.*The first is .*rows.jsonl, line 1", warning
    )
    found, dataset, tokenizer = trained(tmp_path, "last_thought", {"messages": THOUGHTS}, chats=ChatRendering(True))
    assert (found, dataset.stats.notes) == ([f"<think>So {n}</think>{n}<|end|>" for n in (1, 2)], {})
    prompt = tokenizer.apply_chat_template(THOUGHTS[:3], add_generation_prompt=True)["input_ids"]
    assert dataset.read(1).tokens[: len(prompt)].tolist() == prompt


def test_turns_stay_in_one_example_where_splitting_would_change_nothing(tmp_path):
    assert len(trained(tmp_path, "checks_order", {"messages": TOOL}, chats=ChatRendering(True))[0]) == 1


@pytest.mark.parametrize(("quirk", "stop"), [("system_last", "<|end|>"), ("role_stops", "<|user|>")])
def test_a_pair_trains_its_answers_alone_after_the_prompt_of_inference(tmp_path, quirk, stop):
    _, dataset, tokenizer = trained(
        tmp_path, quirk, {"prompt": BRIEF, "chosen": "Black.", "rejected": "Pink."}, "pairs"
    )
    prompt = tokenizer.apply_chat_template(BRIEF, add_generation_prompt=True, tokenize=False)
    assert list(map(tokenizer.decode, dataset.read(0).split())) == [prompt, f"Black.{stop}", f"Pink.{stop}"]


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_a_tools_result_in_a_preferred_answer_is_not_scored(tmp_path, shop, name):
    from unbroken.objectives import MAIN, Job, objective_class

    kind = objective_class(name)
    row = {"prompt": TOOL[:1], "chosen": TOOL[1:], "rejected": "No."}
    _, dataset, tokenizer = trained(tmp_path, "checks_order", row, kind.kind)
    objective = kind(Job(shop.run().config({"objective.name": name}).objective, tokenizer, 0, 256, False))
    labels = objective.views(dataset.read(0), None)[MAIN][0].labels
    assert tokenizer.decode(labels[labels >= 0]) == f"{WRITTEN}<|end|>Noon.<|end|>"


def test_documents_and_template_arguments_reach_the_template(tmp_path):
    row = {"documents": [{"text": "At nine."}], "messages": chat("When?", "Nine.")}
    for own, ending in (({}, "<|end|>!"), ({"enable_thinking": True}, "<|end|>")):
        settings = ChatRendering(arguments={"enable_thinking": False})
        _, dataset, tokenizer = trained(tmp_path, "documents", row | own, chats=settings)
        text = tokenizer.decode(dataset.read(0).tokens)
        assert (text.startswith("<|system|>At nine."), text.endswith(ending)) == (True, True)


def test_a_reply_that_departs_from_the_prompt_of_inference_is_counted(tmp_path):
    def notes(template, messages, **arguments):
        chats = ChatRendering(arguments=arguments)
        dataset = prepared_rows(tmp_path, [{"messages": messages}], tokenizer_for(TEMPLATES[template]), chats=chats)
        return " ".join(dataset.stats.notes)

    assert "end in a reply that does not begin" in notes("olmo3_think", chat("a", "1"))
    assert "an earlier reply that does not begin" in notes("qwen3", chat("a", "1", "b", "2"), enable_thinking=False)
    assert not notes("qwen3", chat("a", "1", "b", "2"))
