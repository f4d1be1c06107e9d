from types import SimpleNamespace

from prunelab.support import memory


def test_garbage_is_collected_again_only_after_ten_times_as_much_work(monkeypatch):
    clock, collected_at = SimpleNamespace(now=0), []

    def collect():
        collected_at.append(clock.now)
        clock.now += 1

    monkeypatch.setattr(memory, "_collect_after", 0)
    monkeypatch.setattr(memory, "gc", SimpleNamespace(collect=collect))
    monkeypatch.setattr(memory, "time", SimpleNamespace(process_time=lambda: clock.now))
    for clock.now in (0, 2, 9, 11, 15, 40):
        memory.return_freed_memory(cycles=True)
    assert collected_at == [0, 11, 40]
