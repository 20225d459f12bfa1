load(":defs.bzl", "relabel_binaries", "relabel_tests", "sources")

exports_files(["import_modules.py"])

py_library(
    name = "tools",
    srcs = sources(),
    visibility = ["//benchmarks:__pkg__"],
    deps = ["//relabel"],
)

relabel_binaries(
    "make_*.py",
    deps = [":tools"],
)

relabel_tests(deps = [":tools"])
