"""Builds the daily DAG. It needs Airflow alone: every task launches a command."""
