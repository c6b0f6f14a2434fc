"""Using a page as a person would, and looking at what its viewer has drawn."""

import numpy as np

_NEXT_FRAME = "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def settle(page):
    page.wait_for_selector("body[aria-busy=false]")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        settle(page)


def colour_at(page, across=0.5, down=0.5):
    """The red, green and blue that the viewer shows, at these shares of its width and height."""
    page.evaluate(_NEXT_FRAME)
    read = "(c, [x, y]) => [...c.getContext('2d').getImageData(c.width * x, c.height * y, 1, 1).data.slice(0, 3)]"
    return page.locator("canvas").evaluate(read, [across, down])


def extent_of(page, colour):
    """The left, top, right and bottom of all that the viewer shows in this colour, as shares of it; None if nothing."""
    page.evaluate(_NEXT_FRAME)
    find = """(c, colour) => {
        const { data } = c.getContext('2d').getImageData(0, 0, c.width, c.height);
        let [left, top, right, bottom] = [2, 2, -1, -1];
        for (let i = 0; i < data.length; i += 4) {
            if (data[i] !== colour[0] || data[i + 1] !== colour[1] || data[i + 2] !== colour[2]) continue;
            const [x, y] = [(i / 4 % c.width) / c.width, Math.floor(i / 4 / c.width) / c.height];
            [left, top, right, bottom] = [Math.min(left, x), Math.min(top, y), Math.max(right, x), Math.max(bottom, y)];
        }
        return right < 0 ? null : [left, top, right, bottom];
    }"""
    return page.locator("canvas").evaluate(find, list(colour))


def drag(page, size, start, end, zoom=1):
    """Drag between two points of a picture of this (width, height), which is centred in the viewer."""
    canvas = page.locator("canvas").bounding_box()
    room = np.array([canvas["width"], canvas["height"]])
    for point, then in ((start, page.mouse.down), (end, page.mouse.up)):
        offset = (np.array(point) - np.array(size) / 2) * zoom * min(room / size)
        page.mouse.move(*([canvas["x"], canvas["y"]] + room / 2 + offset).tolist())
        then()


def fits_its_width(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
