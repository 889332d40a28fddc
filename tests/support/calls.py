"""Records and counts calls, so that a test can bound work without timing it."""

import cProfile
import pstats


def calls_of(monkeypatch, owner, name):
    """Return a list that gets the positional arguments of each call, from now on. The method still runs."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(given) or real(*given, **named))
    return calls


def total_calls(function, *arguments):
    """Run a function, and return how many calls it made at any depth."""
    with cProfile.Profile() as profile:
        function(*arguments)
    return pstats.Stats(profile).total_calls
