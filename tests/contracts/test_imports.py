"""Any file can be understood from those that it imports."""

import graphlib

import grimp


def test_no_files_import_each_other_in_a_circle():
    """Imports for type checking, and those inside functions, count too."""
    graph = grimp.build_graph("hpd", "hpctl", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "hpd.model.study" in imports["hpd.scheduler.state"]
    graphlib.TopologicalSorter(imports).prepare()
