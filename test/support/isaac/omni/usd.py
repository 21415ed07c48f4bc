from types import SimpleNamespace


def get_context():
    return SimpleNamespace(new_stage=lambda: None)
