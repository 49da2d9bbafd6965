"""Steps on vectors and graphs in plain sentences."""

from collections.abc import Callable

from lawful_prereg.spec import array_steps as steps
from lawful_prereg.spec.conditions import Match

_FEATURES = {
    "word_tfidf": "TF-IDF of its words and word pairs",
    "character_tfidf": "TF-IDF of its runs of 3 to 5 characters",
    "word_set": "set of its words",
    "word_count": "number of its distinct words",
}
_MEASURES = {"cosine": "cosine", "jaccard": "Jaccard index", "distance": "Euclidean distance"}


def describe(step: steps.ArrayStep, describe_match: Callable[[Match], str]) -> str:
    """What a step does to one group."""
    match step:
        case steps.Normalize():
            return "scale each vector to length 1"
        case steps.Center():
            return "subtract the mean vector"
        case steps.TextVectors():
            fitted = f", fitted on the cohort {step.cohort}" * bool(step.cohort)
            return f"replace each prompt's value by the {_FEATURES[step.features]}{fitted}"
        case steps.WordVectors():
            return f"make a vector of the values by {step.column}"
        case steps.Pairwise():
            return f"take the {_MEASURES[step.step]} of each {step.column} with each other"
        case steps.NearestCentroid():
            return _predict(step, "the nearest centroid" + " under idf weights" * step.idf)
        case steps.Probe():
            scaled = ", scaled on the training rows" * step.scale
            return _predict(step, f"a {step.method} probe (penalty {step.penalty:g}{scaled})")
        case steps.Embed():
            kept = f" and take its {step.report}" * (step.report != "vectors")
            return f"reduce to {step.components} dimensions by {step.step.upper()}{kept}"
        case steps.Coordinates():
            return f"list the first {step.count} coordinates by axis"
        case steps.Nearest():
            return f"keep the top {step.count} (ties to the lower {step.ties})"
        case steps.Retrieval():
            name = "ROC AUC" if step.step == "auc" else "best reciprocal rank"
            return f"take the {name} of rows where {describe_match(step.match)}"
        case steps.Residuals():
            return f"take the residuals of least squares on {' and '.join(step.columns)}"
        case steps.AdjustedRand():
            return f"take the adjusted Rand index with {step.column}"
        case steps.Split(step="communities"):
            return "halve the graph by its Fiedler vector"
        case steps.Split():
            return "take the best halving's mean weight within less that between"
        case steps.GraphSimilarity():
            return (
                f"take the mean Weisfeiler-Lehman cosine (height {step.height}) of each "
                f"{step.graph}'s graph with the others"
            )
        case steps.MatchGraphs():
            return (
                f"match {step.item} between every two of {step.graph} on the edges where "
                f"{describe_match(step.fit)}, and take the gain in correlation on the rest"
            )


def _predict(step: steps.Classifier, model: str) -> str:
    held = f"{step.folds} folds of" if step.folds else "each"
    return f"predict {step.column} by {model}, holding out {held} {step.hold_out} in turn"
