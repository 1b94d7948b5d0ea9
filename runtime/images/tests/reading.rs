//! Reads files that the `image` crate writes, and those that `.ci/resizing.py` does.

use std::io::Cursor;
use std::path::PathBuf;

use image::codecs::png::PngEncoder;
use image::{DynamicImage, ImageEncoder, ImageFormat, RgbImage, RgbaImage};
use powerinfer_images::{Header, ImageError, Optics, Picture, Sizing};

const FORMATS: [ImageFormat; 4] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];

fn optics(patch: usize, merge: usize, sizing: Sizing, tokens: usize) -> Optics {
    Optics {
        patch,
        merge,
        sizing,
        tokens,
        mean: [0.5; 3],
        deviation: [0.5; 3],
        placeholder: String::new(),
        around: Default::default(),
        is_mutual: false,
        has_axes: false,
    }
}

fn optics_of(model: &str) -> Optics {
    match model {
        "qwen35" => optics(16, 2, Sizing::Nearest { least_tokens: 64 }, 4096),
        "gemma3" => optics(14, 4, Sizing::Square, 256),
        "gemma4" => optics(16, 3, Sizing::Filling, 280),
        _ => panic!("no model is called {model}"),
    }
}

/// Resizes no small image.
fn read(file: &[u8]) -> Result<Picture, ImageError> {
    Picture::read(file, &optics(1, 1, Sizing::Nearest { least_tokens: 1 }, 1 << 20))
}

fn file(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// A PNG file that claims this size, and has one pixel.
fn claiming(width: u32, height: u32) -> Vec<u8> {
    let mut file = file(RgbImage::new(1, 1), ImageFormat::Png);
    file[16..24].copy_from_slice([width, height].map(u32::to_be_bytes).as_flattened());
    let checksum = crc32fast::hash(&file[12..29]);
    file[29..33].copy_from_slice(&checksum.to_be_bytes());
    file
}

#[test]
fn each_format_is_read_whole_and_refused_when_cut_short() {
    let image = RgbImage::from_fn(40, 24, |x, y| [100 + x as u8 / 4, 50 + y as u8 / 4, 200].into());
    for format in FORMATS {
        let file = file(image.clone(), format);
        let picture = read(&file).unwrap();
        assert_eq!(picture.size(), [40, 24]);
        assert!(picture.rgb().iter().zip(image.iter()).all(|(a, b)| a.abs_diff(*b) <= 4), "{format:?}");
        for len in [20, file.len() / 2, file.len() - 24] {
            assert!(matches!(read(&file[..len]), Err(ImageError::Damaged(_))), "{len} bytes of {format:?}");
        }
    }
    for other in [&b""[..], b"<svg/>", b"BM\0\0\0\0", b"RIFF\0\0\0\0WAVE"] {
        assert_eq!(read(other), Err(ImageError::Format));
    }
}

#[test]
fn a_webp_frame_of_another_size_than_its_header_is_refused_undecoded() {
    let chunk = |name: &[u8], body: &[u8]| [name, &(body.len() as u32).to_le_bytes(), body].concat();
    let animation = |side: u8| {
        let lossy = chunk(b"VP8 ", &[0x10, 0, 0, 0x9D, 0x01, 0x2A, side, 0, side, 0]);
        let frame = [vec![0; 16], chunk(b"ALPH", &[0, 255]), lossy].concat();
        let canvas = chunk(b"VP8X", &[0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
        chunk(b"RIFF", &[b"WEBP".into(), canvas, chunk(b"ANIM", &[0; 6]), chunk(b"ANMF", &frame)].concat())
    };
    assert!(Header::read(&animation(1)).is_ok());
    assert!(matches!(Header::read(&animation(9)), Err(ImageError::Damaged(_))));
}

#[test]
fn what_is_transparent_lies_on_white_and_grey_keeps_its_levels() {
    let ink = RgbaImage::from_fn(3, 1, |x, _| [0, 0, 0, [0, 128, 255][x as usize]].into());
    let expected = [[255; 3], [127; 3], [0; 3]];
    assert_eq!(read(&file(ink, ImageFormat::Png)).unwrap().rgb(), expected.as_flattened());
    let grey = image::ImageBuffer::from_fn(3, 1, |x, _| image::Luma([[0xFFFFu16, 0x7F7F, 0][x as usize]]));
    assert_eq!(read(&file(grey, ImageFormat::Png)).unwrap().rgb(), expected.as_flattened());
}

#[test]
fn an_image_is_turned_as_its_exif_says() {
    let mut file = Vec::new();
    let mut encoder = PngEncoder::new(&mut file);
    let quarter_turn = b"MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    encoder.set_exif_metadata(quarter_turn.into()).unwrap();
    encoder.write_image(&[1, 2, 3, 4, 5, 6], 3, 2, image::ExtendedColorType::L8).unwrap();
    let picture = read(&file).unwrap();
    assert_eq!(picture.size(), [2, 3]);
    assert_eq!(picture.rgb(), [4, 1, 5, 2, 6, 3].map(|level| [level; 3]).as_flattened());
}

#[test]
fn a_header_past_the_limits_is_refused() {
    assert!(Header::read(&claiming(8192, 8192)).is_ok() && Header::read(&claiming(200, 1)).is_ok());
    assert_eq!(read(&claiming(8193, 8192)), Err(ImageError::Large { width: 8193, height: 8192 }));
    assert_eq!(read(&claiming(1, 201)), Err(ImageError::Narrow { width: 1, height: 201 }));
    assert!(read(&claiming(1 << 30, 1 << 30)).is_err());
}

#[test]
fn a_header_tells_the_tokens_and_they_never_pass_the_most() {
    let tokens = |size: [u32; 2], optics: &Optics| Header::read(&claiming(size[0], size[1])).unwrap().tokens(optics);
    let screen = ["qwen35", "gemma3", "gemma4"].map(|model| tokens([1920, 1080], &optics_of(model)));
    assert_eq!(screen, [60 * 34, 256, 22 * 12]);
    for sizing in [Sizing::Nearest { least_tokens: 64 }, Sizing::Filling, Sizing::Square] {
        for most in [1, 2, 63, 64, 70, 4096] {
            for size in [[1, 1], [200, 1], [30, 6000], [33, 31], [8000, 8000]] {
                assert!((1..=most).contains(&tokens(size, &optics(16, 2, sizing, most))), "{sizing:?} {most} {size:?}");
            }
        }
    }
}

/// Each line of the list has an image, a model, and what its processor made of that.
#[test]
#[ignore = "needs POWERINFER_MADE, a folder that .ci/resizing.py has written"]
fn made_images_are_resized_as_the_processors_do() {
    let folder = PathBuf::from(std::env::var_os("POWERINFER_MADE").expect("POWERINFER_MADE names a folder"));
    let list = std::fs::read_to_string(folder.join("resized.txt")).unwrap();
    let mut failures = Vec::new();
    for line in list.lines() {
        let [source, model, resized] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let picture = Picture::read(&std::fs::read(folder.join(source)).unwrap(), &optics_of(model)).unwrap();
        let expected = image::open(folder.join(resized)).unwrap().into_rgb8();
        assert_eq!(picture.size(), [expected.width() as usize, expected.height() as usize], "{line}");
        let errors = || picture.rgb().iter().zip(expected.iter()).map(|(a, b)| a.abs_diff(*b));
        let worst = errors().max().unwrap();
        let mean = errors().map(f64::from).sum::<f64>() / expected.len() as f64;
        println!("{source} for {model}: at worst {worst}, and {mean:.3} on average");
        if worst > 2 || mean > 0.1 {
            failures.push(line);
        }
    }
    assert!(!list.is_empty() && failures.is_empty(), "{failures:?}");
}
