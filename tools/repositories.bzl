"""The external repositories. Bazel downloads none of them."""

def _python_environment(ctx):
    python = ctx.os.environ.get("RELABEL_PYTHON")
    if not python:
        # Reading the pins makes Bazel run this again when they change.
        ctx.read(Label("//tools:requirements.txt"))
        ctx.report_progress("Setting up .venv")
        result = ctx.execute(
            ["python3", ctx.path(Label("//tools:run.py")), "setup"],
            timeout = 3600,
        )
        if result.return_code:
            fail("`python3 tools/run.py setup` failed. Mend that, or set " +
                 "RELABEL_PYTHON to a Python that has the dependencies.\n" +
                 result.stderr)
        python = result.stdout.splitlines()[-1]
    if not python.startswith("/") or not ctx.path(python).exists:
        fail("RELABEL_PYTHON must be the absolute path of a Python, not " + python)
    ctx.file("BUILD", """
load("@bazel_tools//tools/python:toolchain.bzl", "py_runtime_pair")

py_runtime(name = "runtime", interpreter_path = %r, python_version = "PY3")

py_runtime_pair(name = "runtimes", py3_runtime = ":runtime")

toolchain(
    name = "toolchain",
    toolchain = ":runtimes",
    toolchain_type = "@bazel_tools//tools/python:toolchain_type",
)
""" % python)

python_environment = repository_rule(
    doc = "A toolchain of $RELABEL_PYTHON or else .venv, which it sets up.",
    implementation = _python_environment,
    environ = ["RELABEL_PYTHON"],
    local = True,
)

def _files(ctx):
    for path, text in ctx.attr.files.items():
        ctx.file(path, text)

_local_files = repository_rule(
    implementation = _files,
    attrs = {"files": attr.string_dict()},
)

def _reexport(rules):
    return "".join([
        "def {0}(**kwargs):\n    native.{0}(**kwargs)\n".format(rule)
        for rule in rules
    ])

# buildifier: disable=unnamed-macro
def native_rule_sets():
    """Defines the rule sets that Bazel itself loads, from its native rules."""
    for language, rules in {
        "cc": ["binary", "library", "test", "toolchain", "toolchain_suite"],
        "java": ["binary", "import", "library", "runtime", "toolchain"],
    }.items():
        _local_files(name = "rules_" + language, files = {
            language + "/BUILD": "",
            language + "/defs.bzl": _reexport(
                [language + "_" + rule for rule in rules],
            ),
        })
