"""Small videos in many formats, and their frames by a plain sequential decode."""

from fractions import Fraction

import av
import numpy as np

B_FRAMES = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0", "preset": "superfast"}


def write_video(path, codec="libx264", options=B_FRAMES, stamps=range(0, 1600, 40), **settings):
    """A moving texture, with a frame at each of ``stamps``, which are in milliseconds."""
    height, width = settings.get("size", (48, 112))
    texture = np.random.default_rng(0).integers(256, size=(height // 4 + 1, 200, 3), dtype=np.uint8)
    texture = texture.repeat(4, 0).repeat(4, 1)[:height]
    with av.open(str(path), "w", container_options=settings.get("muxer", {})) as container:
        stream = container.add_stream(codec, 25, options=dict(options))
        encoder = stream.cctx
        encoder.height, encoder.width, encoder.thread_count = height, width, 1
        encoder.pix_fmt = settings.get("pixels", "yuv420p")
        encoder.time_base = tick = Fraction(1, settings.get("ticks", 1000))
        if "rotation" in settings:
            stream.set_display_rotation(settings["rotation"], hflip=settings.get("mirror", False))
        for number, stamp in enumerate(stamps):
            pixels = np.ascontiguousarray(np.roll(texture, 3 * number, 1)[:, :width])
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = int(Fraction(stamp, 1000) / tick), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def all_frames(path):
    """Every frame as RGB, and the second at which each is shown."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    return np.stack([f.to_ndarray(format="rgb24") for f in frames]), [f.time for f in frames]
