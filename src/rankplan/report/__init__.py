"""A plan as text for people and programs."""

from rankplan.report.html import report_html
from rankplan.report.page import decision_page
from rankplan.report.plan_json import plan_json, plan_schema
from rankplan.report.ranks import hosts_txt, ranks_csv
from rankplan.report.screen import Line, summary
from rankplan.spec.plan import Outcome

__all__ = ["PAGES", "Line", "plan_files", "plan_json", "plan_schema", "summary"]

PAGES = {"placement-decision.md": decision_page, "report.html": report_html}


def plan_files(outcome: Outcome) -> dict[str, str]:
    """The text of each file, by name."""
    files = {"parallelism-plan.json": plan_json(outcome.record)}
    files |= {name: write(outcome) for name, write in PAGES.items()}
    if outcome.placement is not None:
        nodes = outcome.job.hardware.cluster.nodes
        names = [nodes[host].name for host in outcome.placement.hosts.tolist()]
        files["ranks.csv"] = ranks_csv(outcome.placement, names, outcome.bindings)
        files["hosts.txt"] = hosts_txt(names)
    return files
