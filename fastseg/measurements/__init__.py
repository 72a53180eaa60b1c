"""One module for each kind of measurement, all under the contract in `contract`."""
