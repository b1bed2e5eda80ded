"""The three invariants, under every template within reach. Each text is a word of its own, so the oracle just looks."""

import itertools
import json
import random
import re
from functools import partial

import pytest

from tests.support.prepared import chat, prepared_rows, target_text
from tests.support.templates import QUIRKS, real_templates, tokenizer_for
from unbroken import UserError
from unbroken.data.chat import EXTENDED, ChatRendering, ChatTemplate, extended_template, stops_of
from unbroken.data.example import Example
from unbroken.data.prepare.render import Renderer, Rendering
from unbroken.data.rows import Conversation, Prompted
from unbroken.data.rows.messages import messages_of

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


def violations(messages, examples, tokenizer, stops):
    runs = [run for example in examples for run in stretches(example.stored, tokenizer)]
    targets = "".join(text for text, _ in runs)
    if "GIVEN" in targets:
        yield "something given is a target"
    for word in re.findall(r"(?:SAID|ARG|THOUGHT)\d+x", json.dumps(messages)):
        if targets.count(word) != 1:
            yield f"{word} is trained {targets.count(word)} times"
    if any(last not in stops for _, last in runs):
        yield "a reply does not stop"
    if re.search(r"(^|[>\n])(assistant|model)\n", targets) and "generation %}" not in tokenizer.chat_template:
        yield "a header is a target"


@pytest.mark.parametrize("part", range(4))
@pytest.mark.slow
def test_the_invariants_hold_under_every_template(part):
    found = []
    for name, template in list(TEMPLATES.items())[part::4]:
        tokenizer, rng = tokenizer_for(template), random.Random(name)
        stops = stops_of(tokenizer, ()).all
        together, apart = (
            Renderer(tokenizer, Rendering("causal", 10**5, chats=ChatRendering(s))) for s in ("auto", True)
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
                try:
                    problems = list(violations(trained, renderer.row(row, set()), tokenizer, stops))
                except UserError as error:
                    # Many templates have no place for reasoning beside a call, and a completion cannot be split.
                    may_be_refused = (tools and (thinks or mode == "kto" or name == "system_last")) or (
                        thinks and name == "results_in_turn"
                    )
                    problems = [] if may_be_refused and "rows like this one would" in str(error) else [repr(error)]
                except Exception as error:
                    problems = [repr(error)]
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
    assert (found, set(dataset.stats.notes) - {EXTENDED}) == ([targets], set())


def test_turns_are_split_where_the_template_would_drop_reasoning_unless_the_user_accepts_that(tmp_path):
    found, dataset, _ = trained(tmp_path, "last_thought", {"messages": THOUGHTS}, chats=ChatRendering(False))
    assert found == ["1<|end|><think>So 2</think>2<|end|>"]
    assert "lose the reasoning of earlier replies" in " ".join(dataset.stats.notes)
    with pytest.raises(UserError, match=r"line 1: .*lose the reasoning.*set data\.split_turns=false"):
        trained(tmp_path, "last_thought", {"messages": THOUGHTS}, mask="all")
    found, dataset, tokenizer = trained(tmp_path, "last_thought", {"messages": THOUGHTS})
    assert found == [f"<think>So {n}</think>{n}<|end|>" for n in (1, 2)]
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


@pytest.mark.parametrize(
    ("name", "arguments", "replies"),
    [
        ("olmo3_think", {}, ["\n</think>\n\n1", "\n</think>\n\n2"]),
        ("qwen3", {"enable_thinking": False}, ["1", "2"]),
    ],
)
def test_each_reply_follows_the_prompt_of_inference(tmp_path, name, arguments, replies):
    tokenizer, messages = tokenizer_for(TEMPLATES[name]), chat("a", "1", "b", "2")
    chats = ChatRendering(arguments=arguments)
    dataset = prepared_rows(tmp_path, [{"messages": messages}], tokenizer, max_length=9999, chats=chats)
    for index, reply in enumerate(replies):
        example = dataset.read(index)
        prompt = tokenizer.apply_chat_template(messages[: 2 * index + 1], add_generation_prompt=True, **arguments)
        assert example.tokens[: example.targets.argmax()].tolist() == prompt["input_ids"]
        assert target_text(example, tokenizer).partition("<|")[0] == reply


def test_a_reply_that_no_token_could_end_is_refused(tmp_path):
    tokenizer = tokenizer_for(QUIRKS["no_markers"])
    tokenizer.eos_token = None
    with pytest.raises(UserError, match=r"no token that stops generation.*model\.eos_token"):
        prepared_rows(tmp_path, [{"messages": chat("a", "1")}], tokenizer)


def as_served(tokenizer, messages, **arguments):
    if ChatTemplate(tokenizer).takes_only_parts:
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    return tokenizer.apply_chat_template(messages, tokenize=False, **arguments)


@pytest.mark.parametrize("part", range(2))
@pytest.mark.slow
def test_under_every_template_a_server_shows_all_that_a_reply_was_given_and_renders_what_was_trained(part):
    call = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": {"port": "ARG1x"}}}
    messages = [
        {"role": "system", "content": "GIVEN1"},
        {"role": "user", "content": "GIVEN2"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00001", "name": "tide", "content": "GIVEN3"},
        {"role": "assistant", "content": "SAID1x"},
    ]
    arguments = {"tools": TOOLS, "documents": [{"title": "Tides", "text": "GIVEN4"}]}
    found = []
    for name, template in [each for each in TEMPLATES.items() if each[0] != "system_last"][part::2]:
        tokenizer, notes = tokenizer_for(template.replace("strftime_now(", "(")), set()
        examples = Renderer(tokenizer, Rendering("causal", 10**5)).row(Conversation(messages, arguments), notes)
        served = extended_template(tokenizer, stops_of(tokenizer, ()))
        render = partial(as_served, tokenizer)
        plain = chat("a", "1")
        if render(plain, chat_template=served) != render(plain):
            found.append(f"{name}: the extension changes a plain conversation")
        texts = [tokenizer.decode(Example(0, None, example.stored).tokens) for example in examples]
        if EXTENDED in notes:
            render = partial(render, chat_template=served)
        prompt = render(messages[:-1], add_generation_prompt=True, **arguments)
        whole = render(messages, **arguments)
        through_the_reply = texts[-1].partition("SAID1x")[0]
        if not (whole.startswith(through_the_reply) or through_the_reply.startswith(prompt)):
            found.append(f"{name}: trained on {texts[-1]!r}, but served {whole!r}")
        found += [f"{name} lacks {word}" for word in ("ARG1x", *(f"GIVEN{n}" for n in range(5))) if word not in prompt]
    assert not found, "\n".join(found)
