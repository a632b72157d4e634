"""Builds the HTML report of one run or several. Read `page.py` first.

`runs.py` loads the runs. `changes.py`, `forest.py`, `curves.py`, `shares.py`, `budgets.py`,
`marks.py`, `movers.py`, `flips.py` and `samples.py` work out the tables and charts, and the
`report.html` template lays them out. `compare_page.py` makes the page of `heldout compare` from the
same parts. In the browser, `view.js` decides which sets are shown, and `charts.js` and `overlay.js`
draw them.
"""
