"""DCQCN's knobs, settings, NIC profiles and rate laws."""
