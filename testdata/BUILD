filegroup(
    name = "testdata",
    srcs = glob(
        ["**"],
        exclude = ["BUILD"],
    ),
    visibility = ["//:__subpackages__"],
)
