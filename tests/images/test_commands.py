"""Images through `convert`, `LLM`, a request file and the terminal chat, with a tiny Gemma 3."""

import io
import json

import pytest
import tokenizers
import torch
import transformers

from tests.chat.published import published_templates
from tests.images.front import noise, part
from tests.tiny_vision import IMAGE, tiny_vision_model
from tp_engine import LLM, SamplingParams
from tp_engine.entrypoints.cli import chat
from tp_engine.entrypoints.cli.main import main

PICTURES = [noise(16, 13), noise(5, 9, seed=1)]
MARKS = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
FLAGS = ["--device", "cpu", "--no_startup_check", "--max_new_tokens", "8", "--temperature", "0"]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A converted checkpoint, and transformers' tokens and first logprob for each picture."""
    folder = tmp_path_factory.mktemp("gemma3")
    model = tiny_vision_model(folder, "gemma3")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens([f"<unused{id}>" for id in range(backend.get_vocab_size(), IMAGE)])
    backend.add_special_tokens(list(MARKS.values()))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", extra_special_tokens=MARKS
    )
    resizer = transformers.Gemma3ImageProcessorPil(
        size={"height": 12, "width": 12}, image_mean=[0.4, 0.5, 0.6]
    )
    template = published_templates()["gemma3"]
    processor = transformers.Gemma3Processor(resizer, tokenizer, template, image_seq_length=9)
    processor.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()  # Gemma 3 was published with the older file.
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))

    answers, logprobs = [], []
    for picture in PICTURES:
        inputs = processor.apply_chat_template(
            question({"type": "image", "image": picture}),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        with torch.no_grad():
            best = model(**inputs).logits[0, -1].log_softmax(-1).max().item()
            ids = model.generate(**inputs, max_new_tokens=8, do_sample=False, eos_token_id=2)[0].tolist()
        answers.append(ids[inputs["input_ids"].shape[1] :])
        logprobs.append(best)
    assert abs(logprobs[0] - logprobs[1]) > 1e-2
    output = tmp_path_factory.mktemp("converted") / "checkpoint"
    assert main(["convert", "--model", str(folder), "--output_dir", str(output)]) == 0
    return str(output), answers, logprobs


def question(image):
    return [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}]


def test_llm_and_the_terminal_chat_give_the_tokens_of_transformers(converted, tmp_path, monkeypatch, capsys):
    model, answers, logprobs = converted
    params = SamplingParams(max_tokens=8, logprobs=0, temperature=0)
    with LLM(model, device="cpu", startup_check=False) as llm:
        chats = [question({"type": "image_pil", "image_pil": picture}) for picture in PICTURES]
        results = llm.chat(chats, params)
        outputs = [result.outputs[0] for result in results]
        assert [output.token_ids for output in outputs] == answers
        ours = [output.logprobs[0][output.token_ids[0]].logprob for output in outputs]
        assert ours == pytest.approx(logprobs, abs=1e-3)

        PICTURES[1].save(tmp_path / "a picture.png")
        typed = f"/image {tmp_path}/absent.png\n/image '{tmp_path}/a picture.png'\nWhat?\n"
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        monkeypatch.setattr(chat, "LLM", lambda options: llm)
        capsys.readouterr()
        assert main(["chat", model, *FLAGS]) == 1
    printed = capsys.readouterr()
    assert "Cannot read the image" in printed.err
    assert f"of {len(results[1].prompt_token_ids)} prompt tokens reused" in printed.err
    assert printed.out == chat._escape_controls(outputs[1].text) + "\n"


def test_a_request_file_takes_images_and_a_bad_one_fails_only_its_line(converted, tmp_path):
    model, answers, _ = converted
    lines = [{"messages": question(part(image))} for image in (*PICTURES, b"not an image")]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    main(["generate", model, *FLAGS, "--input", f"{tmp_path}/in.jsonl", "--output", f"{tmp_path}/out.jsonl"])
    *good, bad = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [line["output_ids"] for line in good] == answers
    assert "Image 1 is damaged" in bad["error"]
