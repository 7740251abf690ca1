"""What training frameworks do around a loader and offer no hook for.

These modules alone look at their callers' frames.
"""
