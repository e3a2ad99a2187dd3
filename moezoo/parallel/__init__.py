"""One model in several places: ranks, NUMA nodes, and experts beside a GPU."""
