"""Stands in for GLUE's metric, which is on the Hub."""

import datasets
import evaluate


class Accuracy(evaluate.Metric):
    def _info(self):
        columns = {name: datasets.Value("int64") for name in ("predictions", "references")}
        return evaluate.MetricInfo("accuracy", "", datasets.Features(columns))

    def _compute(self, predictions, references):
        hits = sum(guess == truth for guess, truth in zip(predictions, references, strict=True))
        return {"accuracy": hits / len(references)}
