"""report.html: the plan as one page that needs no other file and no network."""

import base64
import hashlib
from importlib import resources

from markupsafe import Markup

from rankplan.report import decision
from rankplan.report.html import bars, cluster_map, frontier, prose, schedule
from rankplan.report.html.markup import section, tag
from rankplan.spec.plan import Outcome

_SCRIPTS = ("ranks.js", "map.js", "sort.js")


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


def _head(title: str, script: str) -> Markup:
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # The browser then runs no other script and fetches nothing, whatever the page holds.
    policy = f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
    return tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy + "img-src data:"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", title),
        tag("style", Markup(_asset("report.css"))),
    )


def report_html(outcome: Outcome) -> str:
    record = outcome.record
    parts = (
        ("remedies", "Remedies", prose.remedies(record)),
        ("cautions", "Cautions", prose.cautions(outcome)),
        ("placement", "Placement", cluster_map.cluster_map(outcome)),
        ("links", "Link load", bars.link_load(record)),
        ("breakdowns", "Memory and time", bars.breakdowns(record)),
        ("pipeline", "Pipeline", schedule.pipeline(outcome)),
        ("frontier", "Throughput against latency", frontier.frontier(outcome)),
        ("questions", "Five questions", prose.questions(record)),
        ("candidates", "Candidates", prose.candidates(record)),
        ("assumptions", "Assumptions", prose.assumptions(record)),
        ("approval", "Approval", prose.approval(record)),
    )
    shown = [(key, title, blocks) for key, title, made in parts if (blocks := list(made))]
    script = "\n".join(map(_asset, _SCRIPTS))
    body = tag(
        "body",
        prose.header(record),
        tag("nav", (tag("a", title, href=f"#{key}") for key, title, _ in shown)),
        tag("main", (section(*each) for each in shown)),
        tag("footer", "Written by rankplan. parallelism-plan.json has every figure in full."),
        tag("script", Markup(script), type="module"),
    )
    title = f"{record.assumptions.model}. {decision.headline(record)}"
    return f"<!doctype html>\n{tag('html', _head(title, script), body, lang='en')}\n"
