import random
import subprocess
import sys
from fractions import Fraction
from io import BytesIO

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageOps

from multimodal_kit import Agent, Capabilities, Limits, MediaError, MediaLimitError, media
from multimodal_kit.testing import ScriptedModel
from tests.media import fixtures as make
from tests.pictures import opened

SOUNDS = [
    ("wav", "pcm_s16le", "audio/wav", {}),
    ("wav", "pcm_f32le", "audio/wav", {}),
    ("mp3", "libmp3lame", "audio/mpeg", {}),
    ("mp3", "libmp3lame", "audio/mpeg", {"id3v2_version": "0", "write_xing": "0"}),
    ("ipod", "aac", "audio/mp4", {}),
    ("mp4", "aac", "audio/mp4", {"movflags": "frag_keyframe+empty_moov"}),
    ("ogg", "libopus", "audio/ogg", {}),
    ("flac", "flac", "audio/flac", {}),
    ("webm", "libopus", "audio/webm", {"live": "1"}),  # a browser's, with no duration
]


def inspect(data, **options):
    return media.inspect(BytesIO(data), **options)


def loudness(data, seconds):
    pcm = b"".join(media.decode_audio(BytesIO(data), sample_rate=8000, seconds=seconds))
    assert len(pcm) / 16_000 == pytest.approx(seconds[1] - seconds[0], abs=0.01)
    return np.abs(np.frombuffer(pcm, "<i2")).mean()


def sample(data, **options):
    options = {
        "seconds": (0, inspect(data).duration),
        "count": 8,
        "size": lambda size: size,
        **options,
    }
    return media.sample_frames(BytesIO(data), **options).frames


@pytest.mark.parametrize(("format", "codec", "mime_type", "options"), SOUNDS)
def test_sound_is_measured_and_decoded_from_any_moment(format, codec, mime_type, options):
    data = make.recording(format, audio=codec, pcm=make.tone(6, quiet=[(3, 4)]), **options)
    found = inspect(data)
    assert (found.kind, found.mime_type, found.duration) == (
        "audio",
        mime_type,
        pytest.approx(6, abs=0.2),
    )
    assert loudness(data, (3.2, 3.8)) < 100 < 5000 < loudness(data, (4.2, 5))


@pytest.mark.parametrize("mime_type", ["audio/mpeg", "audio/ogg", "audio/flac", "audio/wav"])
def test_a_stretch_is_converted(mime_type):
    made = media.encode_audio(BytesIO(media.wav(make.tone(5), 16_000)), mime_type, seconds=(1, 3))
    found = inspect(made.data)
    assert (found.mime_type, made.duration, found.duration) == (
        mime_type,
        2,
        pytest.approx(2, abs=0.15),
    )


def test_a_long_recording_is_split_at_its_silences():
    data = media.wav(make.tone(25, quiet=[(8, 8.5), (17, 17.5)]), 16_000)
    spans = media.split_audio(BytesIO(data), duration=25, max_seconds=10)
    assert [end for _, end in spans] == pytest.approx([8.25, 17.25, 25], abs=0.2)


@given(st.lists(st.integers(1, 999), min_size=1, max_size=8))
def test_resampling_does_not_depend_on_how_the_stream_is_cut(sizes):
    pcm, whole, cut = (
        make.tone(0.2, 44_100),
        media.Resampler(44_100, 16_000),
        media.Resampler(44_100, 16_000),
    )
    edges = [0, *np.cumsum(sizes), len(pcm)]
    pieces = [cut.feed(pcm[edges[n] : edges[n + 1]]) for n in range(len(edges) - 1)]
    assert b"".join(pieces) + cut.flush() == whole.feed(pcm) + whole.flush()


@pytest.mark.parametrize(
    ("format", "mime_type"), [("mp4", "video/mp4"), ("mov", "video/quicktime")]
)
def test_a_phones_video_is_upright_and_its_copy_does_not_say_where_it_was_made(format, mime_type):
    stored = make.quadrants((320, 180)).rotate(90, expand=True)
    data = make.recording(
        format, video="libx264", audio="aac", pcm=make.tone(2), pictures=[stored] * 10, rotation=-90
    )
    copy = media.strip_location(BytesIO(data), mime_type)
    assert [b"loci" in file or b"48.85" in file for file in (data, copy)] == [True, False]
    for file in data, copy:
        found = inspect(file)
        assert (found.mime_type, found.width, found.height, found.has_audio) == (
            mime_type,
            320,
            180,
            True,
        )
        (frame,) = sample(file)
        assert opened(frame.image).getpixel((10, 10)) == pytest.approx(make.RED, abs=20)


@pytest.mark.parametrize(
    ("format", "codec", "options"), [("mp4", "libx264", {}), ("webm", "libvpx", {"live": "1"})]
)
@pytest.mark.parametrize("each", [10, 400])
def test_each_slide_gives_one_frame(format, codec, options, each):
    data = make.recording(
        format,
        video=codec,
        pictures=make.slides(["Price: 10", "Price: 70", "Thanks"], each),
        **options,
    )
    assert inspect(data).has_audio is False
    times = [frame.seconds for frame in sample(data)]
    assert times == pytest.approx([0, each / 5, 2 * each / 5], abs=max(each / 100, 0.3))


def test_frames_keep_to_the_interval_the_stretch_and_the_count():
    data = make.recording(
        "mp4", video="libx264", pictures=make.slides(map(str, range(100, 300)), 1)
    )
    assert [frame.seconds for frame in sample(data, seconds=(10, 19), interval=3)] == [10, 13, 16]
    times = [frame.seconds for frame in sample(data, count=5)]
    assert len(times) == 5
    assert max(np.diff([*times, 40])) < 20


@pytest.mark.parametrize(
    "options", [{}, {"movflags": "faststart"}, {"format": "webm"}, {"format": "wav"}]
)
def test_a_cut_off_recording_is_refused(options, tmp_path):
    options = dict(options)
    format = options.pop("format", "mp4")
    codec = {"mp4": "aac", "webm": "libopus", "wav": "pcm_s16le"}[format]
    make.recording(format, audio=codec, pcm=make.tone(20), out=str(tmp_path / "a"), **options)
    data = (tmp_path / "a").read_bytes()
    with pytest.raises(MediaError, match="cut off"):
        inspect(data[: len(data) // 2])


def test_a_playlist_is_not_followed_and_a_long_recording_is_refused(tmp_path):
    (tmp_path / "private.wav").write_bytes(media.wav(make.tone(2), 16_000))
    with pytest.raises(MediaError):
        inspect(f"ffconcat version 1.0\nfile '{tmp_path}/private.wav'\n".encode(), filename="a.mp4")
    with pytest.raises(MediaLimitError, match="max_duration"):
        inspect((tmp_path / "private.wav").read_bytes(), limits=Limits(max_duration=1))


def test_padding_tags_and_joins_in_an_mp3_are_skipped_but_much_damage_is_an_error():
    one = make.recording("mp3", audio="libmp3lame", pcm=make.tone(2))
    data = one + one + bytes(3000)
    assert inspect(data).duration == pytest.approx(4, abs=0.5)
    assert media.encode_audio(BytesIO(data), "audio/wav").duration == pytest.approx(4, abs=0.5)
    sound = make.recording("ipod", audio="aac", pcm=make.tone(20))
    damaged = sound[:5000] + b"\xff" * 20_000 + sound[25_000:]
    with pytest.raises(MediaError, match="damaged"):
        media.encode_audio(BytesIO(damaged), "audio/wav")


def test_sound_in_a_codec_that_mp4_lacks_still_loses_its_place():
    data = make.recording("mov", audio="adpcm_ima_qt", pcm=make.tone(2))
    copy = media.strip_location(BytesIO(data), inspect(data).mime_type)
    assert b"48.8583" not in copy
    assert loudness(copy, (0.5, 1.5)) > 5000


@pytest.mark.parametrize("second", [3, 40])
def test_ogg_files_that_were_joined_are_one_recording(second):
    links = [make.recording("ogg", audio="libopus", pcm=make.tone(n)) for n in (20, second)]
    file, total = BytesIO(b"".join(links)), 20 + second
    assert media.inspect(file).duration == pytest.approx(total, abs=0.1)
    for start in 15, total - 2:
        pcm = b"".join(media.decode_audio(file, sample_rate=8000, seconds=(start, total)))
        assert len(pcm) / 16_000 == pytest.approx(total - start, abs=0.1)


@pytest.mark.parametrize("start", [b"\xff\xf1", b"\xff\xfb", b"BM"])
def test_binary_data_that_starts_like_media_by_chance_is_a_file(start):
    data = start + random.Random(1).randbytes(3000)
    assert media.inspect(BytesIO(data)).kind == "file"
    with pytest.raises(MediaError, match="damaged"):
        media.inspect(BytesIO(data), filename="picture.bmp" if start == b"BM" else "song.mp3")


def test_tags_that_are_not_utf8_are_no_obstacle():
    tagged = make.recording("mp4", audio="aac", pcm=make.tone(1))
    data = tagged.replace(b"Lavf", "Café".encode("latin-1"))  # the encoder's name
    assert data != tagged
    assert media.inspect(BytesIO(data)).duration == pytest.approx(1, abs=0.2)
    assert "Café".encode("latin-1") not in media.strip_location(BytesIO(data), "audio/mp4")


def tracks(format, *sounds, codec="aac"):
    """A file with a track for each (hertz, from, to, language)."""
    with av.open(out := BytesIO(), "w", format) as container:
        streams = [container.add_stream(codec, rate=16_000, layout="mono") for _ in sounds]
        for stream, (*_, language) in zip(streams, sounds, strict=True):
            stream.metadata["language"] = language
        for second in range(max(end for _, _, end, _ in sounds)):
            for stream, (hertz, start, end, _) in zip(streams, sounds, strict=True):
                if start <= second < end:
                    wave = 8000 * np.sin(2 * np.pi * hertz * np.arange(16_000) / 16_000)
                    frame = av.AudioFrame.from_ndarray(wave.astype("<i2")[None], "s16", "mono")
                    frame.sample_rate, frame.pts = 16_000, second * 16_000
                    container.mux(stream.encode(frame))
        for stream in streams:
            container.mux(stream.encode(None))
    return out.getvalue()


def pitches(data, second):
    pcm = b"".join(
        media.decode_audio(BytesIO(data), sample_rate=8000, seconds=(second, second + 1))
    )
    spectrum = np.abs(np.fft.rfft(np.frombuffer(pcm, "<i2"), 8000)) / 4000
    return [hertz for hertz in (440, 1000) if spectrum[hertz] > 4000]


async def sent(data, *types):
    model = ScriptedModel("Done.", capabilities=Capabilities(input_types=frozenset(types)))
    reply = await Agent(model).run("What is this?", data)
    return list(model.requests[0].media.values()), [each.reason for each in reply.degradations]


@pytest.mark.parametrize(("format", "codec"), [("mp4", "aac"), ("matroska", "flac")])
def test_sound_tracks_are_mixed_each_at_its_own_times(format, codec):
    data = tracks(format, (440, 0, 30, "und"), (1000, 24, 45, "und"), codec=codec)
    assert [pitches(data, second) for second in (3, 26, 40)] == [[440], [440, 1000], [1000]]
    whole = media.encode_audio(BytesIO(data), "audio/wav")
    assert whole.duration == pytest.approx(45, abs=0.2)
    assert [pitches(whole.data, second) for second in (3, 26, 40)] == [[440], [440, 1000], [1000]]


async def test_a_model_hears_both_tracks_or_is_told_of_a_translation():
    call = tracks("mp4", (440, 0, 2, "eng"), (1000, 0, 2, "eng"))
    (sound,), _ = await sent(call, "audio/mp4", "audio/wav")
    assert (sound.mime_type, pitches(sound.data, 0.5)) == ("audio/wav", [440, 1000])
    dubbed = tracks("mp4", (440, 0, 2, "eng"), (1000, 0, 2, "fra"))
    (sound,), reasons = await sent(dubbed, "audio/mp4", "audio/wav")
    assert (sound.mime_type, pitches(sound.data, 0.5)) == ("audio/mp4", [440])
    assert reasons == ["Its sound tracks in other languages (fra) were left out."]


async def test_a_video_that_cannot_be_copied_goes_as_frames(monkeypatch):
    data = make.recording("mp4", video="libx264", pictures=make.slides(["Gate 4"], 5))
    read = av.open

    def refuse_to_write(file, mode, *args, **options):
        if mode == "w":
            raise ValueError("this codec is not allowed in this container")
        return read(file, mode, *args, **options)

    monkeypatch.setattr(av, "open", refuse_to_write)
    files, reasons = await sent(data, "video/mp4", "image/jpeg")
    assert ([file.mime_type for file in files], reasons) == (
        ["image/jpeg"],
        ["The model got 1 of its frames."],
    )


def video_of(format, codec, frames, *, rate=25, prepare=lambda stream: None, pixels="yuv420p"):
    frames = list(frames)
    with av.open(out := BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, rate=rate)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = frames[0].width, frames[0].height, pixels
        prepare(stream)
        for number, frame in enumerate(frames):
            frame.pts, frame.time_base = number, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return out.getvalue()


@pytest.mark.parametrize(
    ("format", "codec", "mime_type"),
    [
        ("asf", "wmv2", "video/x-ms-asf"),
        ("flv", "flv", "video/x-flv"),
        ("mpegts", "libx264", "video/mp2t"),
        ("mpeg1video", "mpeg1video", "video/mpeg"),
        ("h264", "libx264", "video/h264"),
        ("3gp", "mpeg4", "video/3gpp"),
    ],
)
@pytest.mark.parametrize("filename", [None, "clip.mp4"])
def test_video_of_any_format_is_known_by_its_content(format, codec, mime_type, filename):
    pictures = make.slides(["One", "Two 2", "Three 33"], 100, (176, 144))
    data = video_of(format, codec, map(av.VideoFrame.from_image, pictures))
    found = inspect(data, filename=filename)
    assert (found.mime_type, found.duration) == (mime_type, pytest.approx(12, abs=0.2))
    assert [frame.seconds for frame in sample(data, interval=4.5)] == pytest.approx(
        [0, 4.5, 9], abs=0.1
    )


@pytest.mark.parametrize(
    ("format", "codec"),
    [("caf", "alac"), ("au", "pcm_mulaw"), ("wv", "wavpack"), ("w64", "pcm_s16le")],
)
def test_sound_of_any_format_is_known_by_its_content(format, codec):
    data = tracks(format, (440, 0, 3, "und"), codec=codec)
    found = inspect(data)
    assert (found.kind, found.duration, pitches(data, 1.5)) == ("audio", 3, [440])


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_video_is_turned_and_mirrored_as_a_player_does(degrees, mirrored):
    stored = make.quadrants((96, 64))
    data = video_of(
        "mp4",
        "libx264",
        [av.VideoFrame.from_image(stored)],
        prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored),
    )
    expected = stored.rotate(degrees, expand=True)
    expected = ImageOps.mirror(expected) if mirrored else expected
    for file in data, media.strip_location(BytesIO(data), "video/mp4"):
        shown = opened(sample(file)[0].image)
        assert shown.size == expected.size
        for corner in (10, 10), (shown.width - 10, 10):
            assert shown.getpixel(corner) == pytest.approx(expected.getpixel(corner), abs=20)


@pytest.mark.parametrize(
    ("transfer", "signal", "shown"),
    [
        (16, (0.58, 0.58, 0.58), (242, 242, 242)),  # HDR10's paper white
        (16, (0.409, 0.409, 0.409), (118, 118, 118)),  # middle grey
        (16, (0.409, 0.282, 0.212), (144, 39, 21)),
        (18, (0.75, 0.75, 0.75), (242, 242, 242)),  # HLG's paper white
    ],
)
def test_hdr_video_is_tone_mapped(transfer, signal, shown):
    red, green, blue = signal
    luma = 0.2627 * red + 0.678 * green + 0.0593 * blue
    levels = 64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746
    frame = av.VideoFrame(64, 64, "yuv420p10le")
    for plane, level in zip(frame.planes, levels, strict=True):
        plane.update(np.full(plane.buffer_size // 2, round(level), "<u2").tobytes())

    def as_hdr(stream):
        codec = stream.codec_context
        codec.color_trc, codec.color_primaries, codec.colorspace = transfer, 9, 9

    data = video_of("mov", "libx264", [frame], prepare=as_hdr, pixels="yuv420p10le")
    assert opened(sample(data)[0].image).getpixel((30, 30)) == pytest.approx(shown, abs=10)


def test_a_wav_file_is_measured_and_sent_without_the_av_extra():
    script = """
import io, sys
sys.modules["av"] = None
from multimodal_kit import media
file = io.BytesIO(media.wav(bytes(32_000), 16_000))
assert media.inspect(file).duration == 1
assert media.sendable_copy(file, "audio/wav") == file.getvalue()
assert media.inspect(io.BytesIO(bytes(range(256)))).kind == "file"
"""
    subprocess.run([sys.executable, "-c", script], check=True)
