"""Work that cannot change a run's answer: quiet time, and idle connections and ports."""
