import json

import pytest
import yaml
from hypothesis import given, settings
from jsonschema import Draft202012Validator

from hybridcheck.schedule.files import format_case, load_cases
from hybridcheck.schedule.generate import cases
from support import ROOT

SCHEMA = ROOT / "docs/case.schema.json"
GOOD = """\
format: 1
family: linear_full
config: {device_tokens: 64}
steps:
  - submit: {id: a, prompt: [[A, 9]], max_new_tokens: 2}
  - drain
"""

# What is replaced, by what, and the sentence that follows the file's name.
MALFORMED = [
    ("max_new_tokens", "max_new_token", ":5: at steps[0].submit.max_new_token, `max_new_token` is not a known key; did you mean `max_new_tokens`?"),
    (", max_new_tokens: 2", "", ":5: at steps[0].submit, `max_new_tokens` is missing; add it"),
    ("device_tokens", "device_token", ":3: at config.device_token, `device_token` is not a known key; did you mean `device_tokens`?"),
    ("64", "lots", ":3: at config.device_tokens, found text; write a whole number"),
    ("64", "10", ":5: at steps[0].submit, prompt and output take 11 tokens and device_tokens is 10; raise device_tokens"),
    ("64", "64, enable_disk_cache: true", ":3: at config, the disk tier is reached through the host tier; set host_pages above 0"),
    ("id: a", "id: 1", ":5: at steps[0].submit.id, found a whole number; write text (in quotes)"),
    ("9]", "-1]", ":5: at steps[0].submit.prompt[0][1], the value is out of range; write a whole number >= 0"),
    ("9]", "1000000000000]", ":5: at steps[0].submit.prompt[0][1], the value is out of range; write a whole number <= 16777216"),
    ("9]", "0]", ":5: at steps[0].submit.prompt, the prompt is empty; give it at least one token"),
    ("[A, 9]", "{output: z}", ":5: at steps[0].submit.prompt[0], no request `z` comes earlier; submit it first"),
    ("drain", "drian", ":6: at steps[1], `drian` is not allowed; did you mean `drain`?"),
    ("drain", "evict: gpu", ":6: at steps[1].evict, `gpu` is not allowed; use one of device, host, storage"),
    ("drain", "abort: b", ":6: at steps[1], no request `b` has been submitted; submit it first"),
    ("drain", "submit: {id: a, prompt: [[A, 9]], max_new_tokens: 2}", ":6: at steps[1].submit.id, `a` is already used; give each request its own id"),
    ("linear_full", "linear", ":2: at family, `linear` is not a known family; did you mean `linear_full`?"),
    ("format: 1", "format: 2\nnew_key: 1", ":1: at format, format 2 is not one that this version reads; upgrade hybridcheck"),
    ("format: 1", "format: 1\nformat: 1", ":2: at column 1, the key `format` appears twice; keep one"),
    ("  - drain", "  - &x drain\n  - *x", ":7: at column 5, aliases are not supported; write the value out"),
    ("[[A, 9]]", "[" * 99 + "]" * 99, ":5: at column 41, nesting passes the limit of 16; flatten it"),
    ("2}", "2", ":5: at column 13, this is not YAML (expected ',' or '}', but got '<stream end>'); correct it"),
    (GOOD, "", ": at the top level, found nothing; write a mapping"),
]  # fmt: skip


@pytest.mark.parametrize(("old", "new", "sentence"), MALFORMED, ids=[row[2] for row in MALFORMED])
def test_a_malformed_case_exits_2_with_the_file_the_place_and_the_fix(cli, tmp_path, old, new, sentence):
    (tmp_path / "bad.yaml").write_text(GOOD.replace(old, new))
    assert cli("verify", "bad.yaml") == (2, f"error: bad.yaml{sentence}\n")


def long_requests(count, length):
    steps = [{"submit": {"id": f"r{n}", "prompt": [["A", length]], "max_new_tokens": 1}} for n in range(count)]
    return {"config": {"device_tokens": 1 << 24}, "steps": steps}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (long_requests(1, 1 << 22), "4194305 tokens in one request pass the limit of 2097152"),
        (long_requests(20, 1 << 20), "20971540 tokens pass the limit of 16777216"),
        (long_requests(1, 40_000), "the real model's limit of 32768 tokens; write `models: [witness]`"),
        ({"steps": yaml.safe_load(GOOD)["steps"] + [{"step": 10_000}] * 101}, "1010000 scheduler steps pass the limit"),
        ({"config": {"device_tokens": 1 << 24}, "models": ["real"], "family": "full"}, "passes the limit of 4 GiB"),
        ({"family": "\ud800"}, "half of a surrogate pair"),
        ({"requires": ["x" * (4 << 20)]}, "over the limit of 4 MiB"),
    ],
)
def test_past_a_limit_the_refusal_names_it(cli, tmp_path, changes, cause):
    (tmp_path / "big.json").write_text(json.dumps(yaml.safe_load(GOOD) | changes))
    status, output = cli("verify", "big.json")
    assert (status, cause in output, len(output.splitlines())) == (2, True, 1), output


def test_a_file_with_no_end_is_refused(cli):
    assert cli("verify", "/dev/zero") == (2, "error: /dev/zero: the file is over the limit of 4 MiB; split it\n")


def test_the_published_schema_is_current(cli):
    assert cli("schema") == (0, SCHEMA.read_text()), "run `hybridcheck schema > docs/case.schema.json`"


def test_the_schema_takes_every_case_of_ours_and_no_case_of_the_wrong_shape():
    schema = json.loads(SCHEMA.read_text())
    Draft202012Validator.check_schema(schema)
    validator = Draft202012Validator(schema)
    folders = (
        "cases",
        "findings/lightllm",
        "findings/sglang",
        "findings/sglang_scheduler",
        "findings/llama_server",
        "tests/released/format_1/cases",
    )
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.yaml")):
        validator.validate(yaml.safe_load(path.read_text()))
    wrong = [("max_new_tokens", "max_new_token"), ("device_tokens", "window_tokens"), ("64", "lots"), ("9]", "-1]")]
    wrong += [("drain", "drian"), ("drain", "{step: 1, abort: a}"), ("linear_full", "linear"), ("1\n", "2\n")]
    assert validator.is_valid(yaml.safe_load(GOOD))
    assert [change for change in wrong if validator.is_valid(yaml.safe_load(GOOD.replace(*change)))] == []


def test_loading_a_case_runs_no_code(cli, tmp_path):
    (tmp_path / "bad.yaml").write_text("!!python/object/apply:os.mkdir [made]")
    assert cli("verify", "bad.yaml")[0] == 2
    assert not (tmp_path / "made").exists()


def test_a_bad_line_of_json_lines_is_named(cli, tmp_path):
    good = json.dumps(yaml.safe_load(GOOD))
    (tmp_path / "many.jsonl").write_text(f"{good}\n\n{good.replace('drain', 'wait')}\n")
    assert cli("verify", "many.jsonl")[1].startswith("error: many.jsonl:3: at steps[1], ")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("crlf.yaml", GOOD.replace("\n", "\r\n").encode()),
        ("bom.yml", GOOD.encode("utf-8-sig")),
        ("tabs and bom.json", json.dumps(yaml.safe_load(GOOD), indent="\t").encode("utf-8-sig")),
        ("żółw.jsonl", f"\r\n{json.dumps(yaml.safe_load(GOOD))}\r\n\r\n".encode()),
    ],
)
def test_files_as_people_save_them_give_the_same_case(tmp_path, name, content):
    (tmp_path / "clean.yaml").write_text(GOOD)
    (tmp_path / name).write_bytes(content)
    first, second = load_cases([tmp_path])
    assert first.case == second.case


@settings(max_examples=40)
@given(case=cases("linear_full"))
def test_a_saved_case_loads_as_itself(tmp_path_factory, case):
    path = tmp_path_factory.mktemp("saved") / "case.yaml"
    path.write_text(format_case(case))
    assert load_cases([path])[0].case == case


def test_every_yaml_case_in_the_docs_loads(tmp_path):
    blocks = [block.split("```")[0] for page in ROOT.glob("docs/*.md") for block in page.read_text().split("```yaml\n")]
    examples = [block for block in blocks if block.startswith("format: 1\nfamily")]
    for index, example in enumerate(examples):
        (tmp_path / f"{index}.yaml").write_text(example)
    assert len(load_cases([tmp_path])) == len(examples)
