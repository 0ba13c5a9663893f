"""The seam's table, against the seam's own source. tests/weightless has it against vLLM."""

import ast
import re

from rig.processes import ROOT

SEAM = ROOT / "connector/kvlink_connector/seam"


def test_the_table_has_every_private_name_of_vllms_that_the_seam_uses():
    nodes = [n for file in SEAM.rglob("*.py") for n in ast.walk(ast.parse(file.read_text()))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    ours |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    private = {node.attr for node in attributes if re.match(r"_[^_]", node.attr)} - ours
    assert "_reqs_need_recv" in private
    assert private - set(re.findall(r"\w+", (SEAM / "contract.py").read_text())) == set()
