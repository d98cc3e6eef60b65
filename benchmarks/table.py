"""One line for each figure, beside its baseline and its target."""


class Table:
    def __init__(self, title: str) -> None:
        print(f"\n{title}", flush=True)
        self.missed = False

    def row(self, name: str, figure: str, baseline: str, target: str, met: bool) -> None:
        self.missed |= not met
        print(f"  {name:34} {figure:24} {baseline:44} target: {target}{'' if met else '  MISSED'}", flush=True)
