"""The rules of a plan's rows that other code asks for. Their text is printed and saved."""

SHARES_MEMORY = "whole: shares memory"
BY_PRECISION = "precision"
ARRIVED_FROZEN = "arrived frozen"
FROZEN_FOR_GOOD = "frozen for good"
