"""Times relive against its peers. Run `make bench`, or `make bench SUITES=core`."""
