"""From a CSV of questions with cheerful and gloomy answers to a steered chat model."""

from pathlib import Path

import steerlens as sl

model = sl.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
pairs = sl.chat_pairs(model, sl.Pairs.read(Path(__file__).with_name("tone.csv")))
vec = sl.extract(model, pairs, layers=18, pool="response")[18]
print(vec, f"split-half cosine {vec.split_half:.2f}")

prompts = sl.chat_prompts(model, "Describe your home town in one sentence.")
for name, steer in {"gloomy": -1.5 * vec, "unsteered": 0 * vec, "cheerful": 1.5 * vec}.items():
    (answer,) = sl.generate(
        model, prompts, steer, positions="response", temperature=0, max_new_tokens=32
    )
    print(f"{name}: {answer!r}")
