"""What an evaluation's manifest keeps of each pair, so that its tables need no `Pairs`."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import pandas as pd

from steerlens.data import Pairs
from steerlens.stats.resampling import sampled_factors


def pair_facts(pairs: Pairs, keys: Mapping[int, str]) -> dict[str, dict[str, Any]]:
    """The facts of the pairs with these numbers, under their keys.

    A question, or a label of a sampled factor, is named by the key of its first pair. Unlike a
    number, that stays apart from those of other pairs in the same folder.
    """

    def named(labels: Iterable[Hashable]) -> dict[int, str]:
        listed = list(labels)
        firsts: dict[Hashable, str] = {}
        return {number: firsts.setdefault(listed[number], key) for number, key in keys.items()}

    factors = list(map(named, sampled_factors(pairs.with_template_groups().relations())))
    questions, digests = named(pairs.questions or ()), pairs.digests
    return {
        key: {
            "pair": number,
            "question_key": questions[number],
            "factors": [factor[number] for factor in factors],
            "digests": digests[number],
            "answer": pairs.letters[number] if pairs.letters else None,
        }
        for number, key in keys.items()
    }


def facts_table(facts: Mapping[str, Mapping[str, Any]]) -> pd.DataFrame:
    """A row for each pair, by its key."""
    current = {key: _from_version_2(record) for key, record in facts.items()}
    table = pd.DataFrame.from_dict(current, orient="index")
    # A folder may hold several sets of pairs, whose numbers would clash.
    return table if table["pair"].is_unique else table.assign(pair=range(len(table)))


def _from_version_2(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """It had one `unit` for the factors, no questions, and free text among its answers."""
    if "question_key" in record:
        return record
    answer = record["answer"] or ""
    return {
        **record,
        "question_key": record["digests"][0],  # the hash of the prompt and its right answer
        "factors": [record["unit"]],
        "answer": answer if len(answer) == 1 and answer.isalpha() else None,
    }
