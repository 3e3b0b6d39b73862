import json
import shlex
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from hcrt.cli.topology import topology
from hcrt.cli.verbs import cli

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(words):
    return CliRunner().invoke(cli, ["topology", *shlex.split(words)])


def record(words):
    return json.loads(run(f"{words} --json").stdout)


def test_one_network_is_one_record():
    assert record("torus-cube:2x2x8") == {
        "topology": "torus-cube:2x2x8",
        "nodes": 32,
        "links": 80,
        "degree": 5,
        "diameter": 5,
        "connectivity": 5,
        "lines_per_node": 5,
        "cut_bound": 1,
        "constructive_bound": 9,
    }


def test_several_networks_stand_side_by_side():
    specs = "hypercube hypercube:20 tree-cube:3 -n 11"
    assert [each["nodes"] for each in record(specs)] == [11, 2**20, 15]
    lines = run(specs).stdout.splitlines()
    assert lines[0].split() == specs.split()[:3]
    assert lines[2].split() == ["links", "17", "10,485,760", "31"]
    assert len(set(map(len, lines))) == 1


def test_a_route_goes_round_faults_or_is_said_to_be_cut():
    assert record("hypercube:4 --route 1010 0001")["paths"] == [["1010", "0010", "0011", "0001"]]
    assert "00 10 11 01" in run("hypercube:2 --route 00 01 --fault-link 01 00").stdout
    assert "no route: faults cut" in run("hypercube:2 --route 00 11 --fault-node 01 --fault-node 10").stdout


def test_an_embedding_names_each_nodes_place():
    embedding = record("tree-cube:3 --embed hex")["embedding"]
    assert (embedding["dilation"], embedding["congestion"], embedding["expansion"]) == (1, 1, 15 / 14)
    assert embedding["places"]["101"] == [3, 5]


@pytest.mark.parametrize(
    ("words", "marked_hops"),
    [
        ("hypercube -n 1", []),
        ("hypercube -n 11 --route 0000 1111", [4]),
        ("hypercube:4 --paths 0000 0111 --fault-node 0011", [3, 3, 5]),
        ("torus-cube:3x3x2 --embed torus:3x3x2", [45]),
        ("tree-cube:3 --embed hex", [16]),
        ("shuffle-exchange:3", []),
        ("recurrent:1,1,1:2", []),
    ],
)
def test_a_picture_has_every_node_and_link_and_its_marks(words, marked_hops):
    figures = record(f"{words} --svg picture.svg")
    picture = ElementTree.parse("picture.svg").getroot()
    boxes = {(box.get("x"), box.get("y")) for box in picture.iter(f"{SVG}rect") if box.get("rx")}
    curves = [(path.get("stroke-width"), path.get("d").count("M")) for path in picture.iter(f"{SVG}path")]
    assert len(boxes) == figures["nodes"]
    assert curves.count((None, 1)) == figures["links"]
    assert [hops for width, hops in curves if width] == marked_hops
    left, top, width, height = map(float, picture.get("viewBox").split())
    assert all(left < float(x) < left + width and top < float(y) < top + height for x, y in boxes)


def test_the_examples_in_the_help_run():
    examples = [
        line.split("hcrt topology ")[1] for line in topology.help.splitlines() if "hcrt topology " in line
    ]
    assert [run(example).exit_code for example in examples] == [0, 0, 0]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("star", "unknown topology 'star'"),
        ("hypercube", "needs a size"),
        ("hypercube:64", "too large"),
        ("tree-cube:3 -n 16", "has 15 nodes, not 16"),
        ("hypercube:11 --svg big.svg", "too many to draw"),
        ("hypercube:20 --embed ring", "too many for --embed"),
        ("hypercube:2 hypercube:3 --svg two.svg", "give one SPEC"),
        ("hypercube:2 --route 00 01 --embed ring", "choose one"),
        ("hypercube:2 --route 00 7", "'7' is no node"),
        ("hypercube:2 --fault-link 00 11", "no link joins"),
        ("hypercube:2 --embed ring --fault-node 00", "no account of faults"),
        ("hypercube:2 --embed hex", "needs 6 ranks"),
        ("shuffle-exchange:2 --route 00 11", "does not run on"),
        ("hypercube:2 --svg missing/picture.svg", "No such file"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(words, complaint, tmp_path):
    result = run(words)
    assert (result.exit_code, result.stdout) == (2, "")
    assert complaint in result.stderr
    assert not any(tmp_path.iterdir())
