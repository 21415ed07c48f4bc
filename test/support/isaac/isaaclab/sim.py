class SimulationContext:
    current = None

    @classmethod
    def instance(cls):
        return cls.current
