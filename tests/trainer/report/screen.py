"""Reads what a page shows."""


def words(locator):
    return [" ".join(text.split()) for text in locator.all_inner_texts()]


def rows(page, section):
    return words(page.locator(f"#{section} tbody tr:visible"))


def names(page, section):
    return page.locator(f"#{section} [data-set]:visible").evaluate_all(
        "elements => elements.map(e => e.dataset.set)"
    )


def drawn(chart):
    """The lines that Plotly drew, without their bands."""
    chart.scroll_into_view_if_needed()
    chart.locator(".main-svg").first.wait_for()
    settle(chart.page)
    return chart.evaluate("c => c.data.filter(t => !t.fill).map(t => [t.name, t.x, t.y])")


def settle(page):
    """Waits for the frames in which the page's observers see a change and act on it."""
    for _ in range(3):
        page.evaluate("new Promise(requestAnimationFrame)")


def on_screen(locator):
    """Whether the element begins between the navigation bar and the bottom of the window."""
    return locator.evaluate(
        """e => {
            const top = e.getBoundingClientRect().top;
            return top >= document.querySelector("nav").offsetHeight && top < innerHeight - 40;
        }"""
    )


def cut_off(page):
    """The text of whatever needs sideways scrolling, or sticks out of its card, cell or chart."""
    return page.evaluate(
        """() => {
            const wide = [...document.querySelectorAll("html, nav, .card, .scroll, th, td")]
                .filter(e => e.scrollWidth > e.clientWidth + 1);
            const labels = [...document.querySelectorAll(".chart text, .legendtext")].filter(e => {
                const [own, box] = [e, e.closest(".chart")].map(e => e.getBoundingClientRect());
                return own.width && (own.left < box.left - 1 || own.right > box.right + 1);
            });
            return [...wide, ...labels].map(e => e.tagName + e.textContent.trim().slice(0, 60));
        }"""
    )
