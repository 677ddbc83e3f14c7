"""Where measurements are taken: here, or on a Dask cluster."""
