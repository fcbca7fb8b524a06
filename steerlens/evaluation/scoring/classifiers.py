"""A trained text classifier as a scorer."""

from steerlens.engine.text_models import TextModel
from steerlens.errors import InputError, ModelError
from steerlens.evaluation.scoring.scorer import Scorer, Scores
from steerlens.files import PathLike


def classifier(
    model: PathLike,
    label: str | None = None,
    *,
    name: str = "classifier",
    device: str | None = None,
) -> Scorer:
    """The probability that a Hub or local text classifier gives to `label`.

    A regression model gives its own output, and needs no `label` if it has only one. In a sweep,
    the classifier runs on the steered model's device unless `device` names another.
    """
    from transformers import AutoModelForSequenceClassification

    reader = TextModel(AutoModelForSequenceClassification, model, "a text classifier", device)
    if reader.missing:
        raise ModelError(f"{model} has no trained classification head. Name a text classifier.")
    config = reader.config
    labels = {str(known).lower(): index for index, known in config.id2label.items()}
    alone = config.num_labels == 1
    index = 0 if alone and not label else labels.get(str(label).lower())
    if index is None:
        raise InputError(
            f"{model} has no label {label!r}. Choose from {list(config.id2label.values())}."
        )
    # transformers trains a single output as a regression, unless the configuration says otherwise.
    kind = config.problem_type or ("regression" if alone else "single_label_classification")

    def score(texts: list[str]) -> Scores:
        blank = [reader.tokenizer.eos_token_id]  # for a tokenizer that gives an empty text no token
        rows = [ids or blank for ids in reader.tokenizer(texts, verbose=False)["input_ids"]]
        if (longest := max(map(len, rows))) > reader.limit:
            raise InputError(
                f"A text has {longest} tokens, and {model} reads {reader.limit}. Generate fewer."
            )
        outputs = reader.run(rows, lambda output, _: output.logits)
        if kind != "regression":
            independent = alone or kind == "multi_label_classification"
            outputs = outputs.sigmoid() if independent else outputs.softmax(-1)
        return outputs[:, index].double().numpy()

    return Scorer(
        name, score, about=f"{config.id2label[index]} under {model}", follow=reader.follow
    )
