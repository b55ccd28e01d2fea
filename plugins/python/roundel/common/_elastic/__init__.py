"""The parts of elastic training that do not depend on the framework."""
