"""A contract for `lint-imports`, whose own kinds cannot match a name by its leading underscore."""

from importlinter import Contract, ContractCheck, output


class PrivateModules(Contract):
    """A module whose name starts with `_` is imported only from within its own package."""

    def check(self, graph, verbose):
        offences = [
            f"{importer} imports {module}"
            for module in sorted(graph.modules)
            if "._" in module
            for importer in sorted(graph.find_modules_that_directly_import(module))
            if not f"{importer}.".startswith(module.partition("._")[0] + ".")
            and importer != "envpool_svc.__main__"  # Like the console script, it only names the entry point.
        ]
        return ContractCheck(kept=not offences, metadata={"offences": offences})

    def render_broken_contract(self, check):
        for offence in check.metadata["offences"]:
            output.print_error(offence)
