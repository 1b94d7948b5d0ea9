//! Finds the damage to a file's structure that its decoder would not.

use crate::error::ImageError;

fn cut_short() -> ImageError {
    ImageError::Damaged("its end is missing".into())
}

/// The marker of the end must be there. Without it, the decoder fills what is missing with grey.
pub(crate) fn check_jpeg(bytes: &[u8]) -> Result<(), ImageError> {
    let mut rest = bytes;
    while let Some(marker) = rest.iter().position(|&byte| byte == 0xFF) {
        rest = &rest[marker + 1..];
        match *rest {
            [0xD9, ..] => return Ok(()),
            // An escaped byte, padding, and the markers that have no segment.
            [0x00 | 0x01 | 0xD0..=0xD8 | 0xFF, ..] => {}
            // A segment may hold a thumbnail, with an end of its own.
            [_, high, low, ..] => rest = rest.get(1 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or(&[]),
            _ => break,
        }
    }
    Err(cut_short())
}

/// Each chunk must lie within the file, and each lossy frame must have the size that its header gave. The decoder
/// allocates whatever either claims, and panics on a frame that differs from its transparency.
pub(crate) fn check_webp(bytes: &[u8]) -> Result<(), ImageError> {
    let (_, riff) = chunks(bytes).next().ok_or_else(cut_short)??;
    let mut canvas = None;
    for chunk in chunks(riff.get(4..).unwrap_or_default()) {
        match chunk? {
            (b"VP8X", header) => canvas = stated_size(header, 4),
            (b"VP8 ", frame) if canvas.is_some() => check_lossy(frame, canvas)?,
            (b"ANMF", frame) => {
                let mut follows_alpha = false;
                for part in chunks(frame.get(16..).unwrap_or_default()) {
                    let (name, body) = part?;
                    if std::mem::replace(&mut follows_alpha, name == b"ALPH") || name == b"VP8 " {
                        check_lossy(body, stated_size(frame, 6))?;
                    }
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// The names and the bodies of RIFF's chunks.
fn chunks(mut rest: &[u8]) -> impl Iterator<Item = Result<(&[u8; 4], &[u8]), ImageError>> {
    std::iter::from_fn(move || {
        let (name, after) = rest.split_first_chunk()?;
        let (len, after) = after.split_first_chunk()?;
        let len = u32::from_le_bytes(*len) as usize;
        rest = after.get(len.next_multiple_of(2)..).unwrap_or_default();
        Some(after.get(..len).map(|body| (name, body)).ok_or_else(cut_short))
    })
}

/// A header has each side in three bytes, less one.
fn stated_size(header: &[u8], at: usize) -> Option<[u32; 2]> {
    let side = |at: usize| header.get(at..)?.first_chunk().map(|&[a, b, c]| u32::from_le_bytes([a, b, c, 0]) + 1);
    Some([side(at)?, side(at + 3)?])
}

fn check_lossy(frame: &[u8], stated: Option<[u32; 2]>) -> Result<(), ImageError> {
    let side = |at: usize| frame.get(at..)?.first_chunk().map(|&bytes| u32::from(u16::from_le_bytes(bytes) & 0x3FFF));
    // Only a key frame has a size.
    let is_key = frame.first().is_some_and(|tag| tag & 1 == 0);
    if is_key && stated.is_some_and(|stated| stated.map(Some) == [side(6), side(8)]) {
        Ok(())
    } else {
        Err(ImageError::Damaged("a frame has another size than its header".into()))
    }
}
