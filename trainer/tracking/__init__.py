"""The record of a run, and its mirrors: the console and the dashboards."""
