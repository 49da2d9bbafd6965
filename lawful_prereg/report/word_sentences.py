"""Steps on ranks, texts and lists of words in plain sentences."""

from lawful_prereg.errors import show
from lawful_prereg.spec import word_steps as steps
from lawful_prereg.text import after

_WEIGHTS = {
    "idf": "multiply the weights by ln(N / f)",
    "smooth_idf": "multiply the weights by ln((1 + N) / (1 + f))",
    "one": "set the weights to 1",
    "reciprocal_rank": "weigh each word by 1 / its place",
}


def describe(step: steps.WordStep) -> str:
    by = after("for each", getattr(step, "by", []))
    match step:
        case steps.Recovery():
            what = "pass@k" if step.step == "pass_at" else "the area under pass@k over ln k"
            return f"take {what} at k = {', '.join(map(str, step.k))}"
        case steps.Contains():
            return f"count 1 where it holds {' or '.join(map(show, step.any))} and 0 elsewhere"
        case steps.Vote():
            ties = f"the higher mean {step.confidence}, then " * bool(step.confidence)
            return f"take the majority{by}, with ties to {ties}the alphabet"
        case steps.Candidates():
            return f"list the {step.keep} words that come top most often{by}"
        case steps.RankedWords():
            return f"list the words in the order of {step.column}{by}"
        case steps.DropWords():
            return f"drop {len(step.words)} listed words{after('and those in', step.columns)}"
        case steps.PromptFilter():
            return f"apply each prompt filter of {', '.join(step.filters)}"
        case steps.Merge():
            held = "every" if step.step == "consensus" else "any"
            return f"keep the words that {held} list holds, at their mean weight{by}"
        case steps.Reweigh():
            return _WEIGHTS[step.weight] + by
        case steps.TopWords():
            return f"keep the first {step.count} words"
        case steps.Enrichment():
            return (
                f"count the words enriched in each {step.column}{by}, by {step.resamples:,} "
                f"permutations{after('within', step.within)} and Benjamini-Hochberg at "
                f"{step.false_discovery_rate:g}"
            )
        case steps.Streams():
            window = " from {:g} to {:g}".format(*step.window) if step.window else ""
            return f"keep the {step.count} words of most area along {step.column}{window}{by}"
        case steps.TermsFound():
            alike = after("for the same", step.on)
            return f"count the words that are terms of {step.measurement}{alike}"
        case steps.SpellWords():
            return "spell the list out" + " with each word's support" * step.support
        case steps.WordRows():
            return "give each word a row"
