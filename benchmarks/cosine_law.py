"""The cosine law on seven variants by magnitude, away from the study's model or concept.

python benchmarks/cosine_law.py
"""

from measuring import BLOCKS, MODELS

import steerlens as sl

for name, concept in (("gpt2", "sentiment"), ("smollm2", "sentiment"), ("gpt1", "formality")):
    model, layer = sl.load_model(MODELS[name]), BLOCKS[name]
    dense = sl.extract(model, sl.Pairs.builtin(concept), layers=layer)[layer].with_strength(0.25)
    variants = [*map(dense.one_bit, (3, 12, 48, 192)), *map(dense.top_k, (3, 48, 192))]
    print(name, concept, sl.retention(sl.sweep(model, [dense, *variants])), flush=True)
