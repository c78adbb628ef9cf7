import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

import replaybank as rb
from checks import numbered
from replaybank_server.api.http.timings import BOUNDS
from servers import eventually, waiting


def scrape(http):
    """Values by name and label values, the labels in alphabetical order."""
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    return {
        (sample.name.removeprefix("replaybank_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def test_sizes_and_counters(prioritized, client, http):
    buffer = prioritized(10)
    buffer.update_priorities([*buffer.append(numbered(7))[:3], *buffer.append(numbered(5))], [2.0] * 8)
    buffer.sample(27)
    metrics, info = scrape(http), buffer.info()
    counters = {"appended": 12, "sampled": 27, "evicted": 2, "updated": 6, "stale": 2}
    expected = {"rows": 10, "capacity_rows": 10, "raw_bytes": 80, "stored_bytes": info["bytes"]["stored"]}
    expected |= {f"{name}_rows_total": count for name, count in counters.items()}
    assert {name: metrics[name, buffer.name] for name in expected} == expected
    assert metrics[("memory_limit_bytes",)] == 4e9 > metrics[("memory_reserved_bytes",)] > 0
    eventually(lambda: scrape(http)["unsynced_bytes", buffer.name] == 0)
    client.delete(buffer.name)
    assert not [key for key in scrape(http) if buffer.name in key]


def test_waiting_callers(circular, http):
    buffer = circular()
    with ThreadPoolExecutor() as pool:
        samples = [pool.submit(buffer.sample, size, timeout=20) for size in (1, 2)]
        eventually(lambda: waiting(buffer) == 2)
        metrics = scrape(http)
        buffer.append(numbered(2))
        assert [len(sample.result()) for sample in samples] == [1, 2]
    assert [metrics["waiting_callers", buffer.name, call] for call in ("sample", "append")] == [2, 0]
    assert metrics["longest_wait_seconds", buffer.name, "sample"] > 0
    assert scrape(http)["waiting_callers", buffer.name, "sample"] == 0


def test_a_latency_lands_in_its_bucket(circular, http):
    buffer, before = circular(), scrape(http)
    assert not http.post(f"/v1/buffers/{buffer.name}/sample", json={"batch_size": 1, "timeout": 0.03}).is_success
    grown = {key: value - before.get(key, 0) for key, value in scrape(http).items()}
    seconds = grown["request_seconds_sum", "sample"]
    assert seconds >= 0.03
    assert [grown["request_seconds_bucket", str(bound), "sample"] for bound in BOUNDS] == [seconds <= b for b in BOUNDS]
    assert grown["request_seconds_count", "sample"] == grown["refusals_total", "Timeout", "sample"] == 1


def test_callers_cannot_make_labels(http):
    for path in ("/intruder", "/v1/buffers/intruder/sample", "/v1/buffers/a/intruder", '/v1/buffers/"intruder/at'):
        assert http.post(path, json={"batch_size": 1}).is_client_error
    assert "intruder" not in http.get("/metrics").text


def test_unreadable_buffers_are_counted(serve):
    server = serve()
    rb.connect(server.url).create("a", capacity=10).append(numbered(3))
    server.stop()
    for path in server.data_dir.glob("buffers/*/*"):
        path.write_bytes(b"damage" * 200)
    with httpx.Client(base_url=server.start().url, trust_env=False) as http:
        assert scrape(http)[("unreadable_buffers",)] == 1


def test_the_docs_list_every_metric(http):
    page = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    served = re.findall(r"^# TYPE replaybank_(\w+) (\w+)", http.get("/metrics").text, re.MULTILINE)
    assert sorted(re.findall(r"^\| `(\w+)` \| (\w+) \|", page, re.MULTILINE)) == sorted(served) != []
