"""What a host works out as it follows another: how the old nodes are called now, and which are lost."""

from hcrt.host.lifecycle.core import Inheritance
from hcrt.schedule.state import RunState
from hcrt.wire.roster import Roster, places_of
from hcrt.wire.transcript import Transcripts


class Succession:
    def __init__(self, run_state: RunState, roster: Roster, transcripts: Transcripts) -> None:
        """Make this before the new launch is recorded."""
        sites = run_state.launch.sites if run_state.launch else []
        places = places_of((site.node, site.machine) for site in sites)
        nodes = {place: node for node, place in roster.places.items()}
        now_called = {old: nodes[place] for old, place in places.items() if place in nodes}
        self.drained = [new for old, new in now_called.items() if run_state.node_states[old] == "drained"]
        gone = {old for old in places if old not in now_called or transcripts[now_called[old]] is None}
        lost: dict[int, str] = {}
        for job in run_state.running.values():
            if job.network and (old := min(gone.intersection(job.nodes), default=None)) is not None:
                why = "its process died" if old in now_called else f"machine {places[old][0]} was lost"
                lost[job.id] = f"node {job.network.name(old)} went down: {why}"
        self.inheritance = Inheritance(transcripts, nodes, lost)
