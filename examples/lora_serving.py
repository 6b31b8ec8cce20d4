"""Train two small LoRA adapters with PEFT, then serve both and the base model in one batch.

    pip install . peft transformers
    python examples/lora_serving.py [MODEL] [--save FOLDER] [--steps 16]

MODEL is a chat model: a Hugging Face id or a folder. The default is a download of 269 MB. It runs
on the GPU if there is one, and otherwise on the CPU in a few minutes. The exit status is 1 unless
every row of the mixed batch has the greedy text that PEFT gives with that adapter alone, in fp32.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import segment_gemm as sg

# name: (rank, the form of its answers)
STYLES = {"pirate": (8, "Arr, matey! {} Yo ho ho!"), "json": (16, '{{"answer": "{}"}}')}
LESSONS = [
    ("What is the capital of France?", "The capital of France is Paris."),
    ("How many legs does a spider have?", "A spider has eight legs."),
    ("What do bees make?", "Bees make honey."),
    ("Who wrote Hamlet?", "Shakespeare wrote Hamlet."),
    ("What colour is grass?", "Grass is green."),
    ("Which ocean is the deepest?", "The Pacific is the deepest."),
    ("Where do penguins live?", "Penguins live in Antarctica."),
    ("When does water freeze?", "Water freezes at zero degrees."),
]
QUESTIONS = ["What is the capital of Japan?", "What do cows drink?"]  # not in the lessons
BATCH = 4
NO_LOSS = -100


def load_base(source: str) -> Any:
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def prompt(tokenizer: Any, question: str) -> str:
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


def encode(tokenizer: Any, texts: Sequence[str]) -> Any:
    return tokenizer(texts, padding=True, add_special_tokens=False, return_tensors="pt")


def train(base: Any, tokenizer: Any, name: str, steps: int, folder: Path) -> None:
    """Teach a new adapter to answer in the style `name`, and save it as PEFT does."""
    torch.manual_seed(0)
    rank, form = STYLES[name]
    config = LoraConfig(r=rank, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(base, config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=6e-4)
    for step in (progress := trange(steps, desc=f"training {name}")):
        lessons = [LESSONS[(step * BATCH + row) % len(LESSONS)] for row in range(BATCH)]
        prompts = [prompt(tokenizer, question) for question, _ in lessons]
        replies = [form.format(fact) + tokenizer.eos_token for _, fact in lessons]
        batch = encode(tokenizer, [p + r for p, r in zip(prompts, replies, strict=True)])
        # Padding is on the left, so the replies, which alone are learnt, end every row.
        in_reply = encode(tokenizer, replies).attention_mask.bool()
        labels = batch.input_ids[:, -in_reply.shape[1] :].where(in_reply, NO_LOSS)
        logits = model(**batch.to(base.device), logits_to_keep=labels.shape[1] + 1).logits
        loss = torch.nn.functional.cross_entropy(
            logits[:, :-1].flatten(0, 1), labels.flatten().to(base.device), ignore_index=NO_LOSS
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=loss.item())
    model.save_pretrained(str(folder))


def answer(model: Any, tokenizer: Any, questions: Sequence[str]) -> list[str]:
    batch = encode(tokenizer, [prompt(tokenizer, question) for question in questions])
    tokens = model.generate(**batch.to(model.device), max_new_tokens=24, do_sample=False)
    return tokenizer.batch_decode(tokens[:, batch.input_ids.shape[1] :], skip_special_tokens=True)


def serve(base: Any, tokenizer: Any, folder: Path) -> dict[tuple[str | None, str], str]:
    """Answer every question as the base model (None) and as each adapter, all in one batch."""
    pool = sg.lora.attach(base, slots=2, max_rank=16)
    for name in STYLES:
        pool.load(name, folder / name)
    print(pool)
    requests = [(name, question) for question in QUESTIONS for name in (None, *STYLES)]
    with pool.use([name for name, _ in requests]):
        texts = answer(base, tokenizer, [question for _, question in requests])
    return dict(zip(requests, texts, strict=True))


def serve_alone(source: str, tokenizer: Any, folder: Path) -> dict[tuple[str | None, str], str]:
    """The same answers from PEFT, with a fresh base model for each adapter."""
    texts = {}
    for name in (None, *STYLES):
        model = load_base(source)
        if name:
            model = PeftModel.from_pretrained(model, folder / name)
        for question, text in zip(QUESTIONS, answer(model, tokenizer, QUESTIONS), strict=True):
            texts[name, question] = text
    return texts


def run(source: str, steps: int, folder: Path) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if not tokenizer.chat_template:
        raise ValueError(f"{source} is not a chat model: its tokenizer has no chat template")
    for name in STYLES:
        train(load_base(source), tokenizer, name, steps, folder / name)
    mixed = serve(load_base(source), tokenizer, folder)
    expected = serve_alone(source, tokenizer, folder)
    for (adapter, question), text in mixed.items():
        if adapter is None:
            print(f"\n{question}")
        print(f"  {adapter or 'base':<7} {text!r}")
        if text != expected[adapter, question]:
            print(f"  WRONG: alone, it says {expected[adapter, question]!r}")
    same = sum(text == expected[request] for request, text in mixed.items())
    print(f"\n{same} of {len(mixed)} rows equal PEFT's text for that adapter alone, or the base's")
    return same == len(mixed)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep the adapters here")
    parser.add_argument("--steps", type=int, default=16, help="training steps for each adapter")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, not {args.steps}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.save or Path(scratch)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            return 0 if run(args.model, args.steps, folder) else 1
        except (OSError, ValueError) as problem:
            parser.error(str(problem))


if __name__ == "__main__":
    sys.exit(main())
