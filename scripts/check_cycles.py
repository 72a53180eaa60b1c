"""Fail if fastseg's modules import each other in a cycle, also from within functions.

`lint-imports` checks the layers of packages; this also covers the modules within a package.
"""

import graphlib

import grimp

graph = grimp.build_graph("fastseg", cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which lists the cycle
print(f"No import cycle among {len(imports)} modules.")
