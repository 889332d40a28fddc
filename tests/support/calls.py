"""Records the calls of a method."""


def calls_of(monkeypatch, owner, name):
    """Return a list that gets the arguments of each call, from now on. The method still runs."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or real(*given))
    return calls
