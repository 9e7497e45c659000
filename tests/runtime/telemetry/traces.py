"""The rules of Chrome's trace format that Perfetto holds a file to."""

import json
from collections import defaultdict


def check_trace(trace):
    """Gives the slices, and each arrow as the slices that it leaves and enters."""
    events = json.loads(json.dumps(trace, allow_nan=False))["traceEvents"]
    named = {(e["pid"], e["tid"]) for e in events if e["name"] == "thread_name" and e["ph"] == "M"}
    slices, tracks = [event for event in events if event["ph"] == "X"], defaultdict(list)
    for event in slices:
        assert event["ts"] >= 0
        assert event["dur"] > 0
        tracks[event["pid"], event["tid"]].append(event)
    assert set(tracks) == named
    for track in tracks.values():
        under_way = []
        for event in track:
            under_way = [outer for outer in under_way if end(outer) > event["ts"]]
            assert [outer["cat"] for outer in under_way] == (["run"] if event["cat"] == "layer" else [])
            assert all(outer["ts"] <= event["ts"] and end(event) <= end(outer) for outer in under_way)
            under_way.append(event)

    def around(point):
        return next(e for e in tracks[point["pid"], point["tid"]] if e["ts"] <= point["ts"] < end(e))

    starts, arrows = {}, []
    for event in events:
        if event["ph"] == "s":
            starts[event["id"]] = event
        elif event["ph"] == "f":
            arrows.append((around(start := starts.pop(event["id"])), around(event)))
            assert start["ts"] <= event["ts"]
    assert not starts
    return slices, arrows


def end(event):
    return event["ts"] + event["dur"]
