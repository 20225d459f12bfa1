"""Macros that find a folder's targets, so that a new file needs no edit."""

# The packages under //relabel, lowest first. Each is visible to higher layers.
_LAYERS = [
    ["episodes"],
    ["goals"],
    ["setups"],
    ["transforms"],
    ["sampling"],
    ["multitask"],
    ["replay"],
    ["formats"],
    ["envs", "offline", "online"],
    ["inspection", "learned"],
    ["planning"],
    ["jobs"],
    ["beam", "training"],
]

PACKAGES = ["//relabel/" + name for layer in _LAYERS for name in layer]

_TESTS = ["**/*_test.py"]

def _users(name):
    for height, layer in enumerate(_LAYERS):
        if name in layer:
            return ["//bin:__pkg__", "//relabel:__pkg__"] + [
                "//relabel/%s:__pkg__" % user
                for higher in _LAYERS[height + 1:]
                for user in higher
            ]
    fail("Add %r to _LAYERS in tools/defs.bzl." % name)

def sources():
    """Returns this folder's Python files, without the tests."""
    return native.glob(["**/*.py"], exclude = _TESTS)

# buildifier: disable=unnamed-macro
def relabel_tests(deps = [], data = [], all_slow = False):
    """Makes a test of each `*_test.py`; a `*_learning_test.py` is tagged slow.

    Args:
      deps: What they need besides the library, the binaries and test helpers.
      data: What they read besides testdata/.
      all_slow: Whether to tag them all so.
    """
    for path in native.glob(_TESTS, allow_empty = True):
        slow = all_slow or path.endswith("_learning_test.py")
        native.py_test(
            name = path.removesuffix(".py"),
            srcs = [path],
            deps = ["//bin", "//relabel", "//relabel/testing"] + deps,
            data = ["//testdata"] + data,
            size = "large" if slow else "medium",
            tags = ["slow"] if slow else [],
        )

# buildifier: disable=unnamed-macro
def relabel_binaries(pattern, deps):
    """Makes a binary of each file that matches `pattern`, tests aside."""
    for path in native.glob([pattern], exclude = _TESTS, allow_empty = True):
        native.py_binary(
            name = path.removesuffix(".py"),
            srcs = [path],
            deps = deps,
        )

def relabel_package(name, deps = []):
    """Defines a package under //relabel: its library and its tests.

    Args:
      name: The folder's name, which is listed in `_LAYERS`.
      deps: The lower packages that it imports. `:imports_test` imports each of
        its modules with only those.
    """
    srcs = sources()
    native.py_library(
        name = name,
        srcs = srcs,
        deps = ["//relabel:init"] + deps,
        visibility = _users(name),
    )
    native.py_test(
        name = "imports_test",
        srcs = ["//tools:import_modules.py"],
        main = "//tools:import_modules.py",
        args = [native.package_name() + "/" + path for path in srcs],
        deps = [":" + name],
        tags = ["imports"],
    )
    relabel_tests()
