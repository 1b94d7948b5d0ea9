//! An input is a vocabulary as an artifact stores it.

use text::{Encoding, TokenType, Tokenizer, TokenizerKind, Vocabulary};

use super::Outcome;

pub fn seeds() -> Vec<Vec<u8>> {
    let tokens = ["<unk>", "<s>", "</s>", "<think>", "<0xC3>", "▁", "Ġ", "a", "b", "ab", "Ġab"].map(String::from);
    let kinds = [2, 3, 3, 4, 6, 1, 1, 1, 1, 1, 1].map(|kind| TokenType::try_from(kind).unwrap());
    let both = Vocabulary { tokens: tokens.into(), token_types: kinds.into(), bos: Some(1), ..Vocabulary::default() };
    let scores = (0..11u8).map(|rank| -f32::from(rank)).collect();
    let pieces = Vocabulary { scores, unk: Some(0), add_bos: true, add_space_prefix: true, ..both.clone() };
    let (pre_tokenizer, merges) = ("llama-bpe".into(), vec!["a b".into(), "Ġ ab".into()]);
    let pairs = Vocabulary { kind: TokenizerKind::ByteBpe, pre_tokenizer, merges, ..both };
    let kind = TokenizerKind::LetterBpe;
    let letters = Vocabulary { kind, suppressed: vec![3], stripping: vec![1], ..pairs.clone() };
    vec![pieces.to_bytes(), pairs.to_bytes(), letters.to_bytes()]
}

pub fn read(input: &[u8]) -> Outcome {
    let tokenizer = Tokenizer::new(Vocabulary::from_bytes(input)?)?;
    let text = format!("<s>ab ab é12 <think>\n{}", tokenizer.vocabulary().tokens.concat());
    let ids = tokenizer.encode(&text, Encoding::FULL);
    assert!(ids.iter().chain(tokenizer.end_ids()).all(|&id| (id as usize) < tokenizer.token_count()));
    tokenizer.decode(&ids);
    assert_eq!(&Vocabulary::from_bytes(&tokenizer.vocabulary().to_bytes()).unwrap(), tokenizer.vocabulary());
    Ok(())
}
