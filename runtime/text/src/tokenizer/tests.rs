//! Checks the tokenizers on vocabularies small enough to follow by hand.

use super::*;

pub(crate) fn bpe_vocabulary() -> Vocabulary {
    let merges = ["l l", "h e", "he ll", "Ġ hell", "a a", "aa aa"];
    let mut tokens: Vec<String> = bpe::BYTE_LETTERS.iter().map(char::to_string).collect();
    tokens.extend(merges.iter().map(|pair| pair.replace(' ', "")).chain(["whole".into()]));
    let mut token_types = vec![TokenType::Normal; tokens.len()];
    tokens.extend(["<bos>", "<|im_start|>", "<|im_end|>", "<think>"].map(String::from));
    token_types.extend([TokenType::Control, TokenType::Control, TokenType::UserDefined, TokenType::UserDefined]);
    Vocabulary {
        kind: TokenizerKind::ByteBpe,
        pre_tokenizer: "qwen2".into(),
        bos: Some(tokens.len() as u32 - 4),
        add_bos: true,
        tokens,
        token_types,
        merges: merges.map(String::from).into(),
        ..Vocabulary::default()
    }
}

fn sentence_piece() -> Tokenizer {
    let mut tokens = vec![("<unk>".to_string(), 0.0, TokenType::Unknown), ("<s>".into(), 0.0, TokenType::Control)];
    tokens.extend((0..=255).map(|byte| (format!("<0x{byte:02X}>"), 0.0, TokenType::Byte)));
    let words = [("▁", -9.0), ("a", -9.0), ("b", -9.0), ("ab", -2.0), ("▁a", -3.0), ("bb", -1.0), ("aa", -4.0)];
    tokens.extend(words.map(|(spelling, score)| (spelling.into(), score, TokenType::Normal)));
    let (tokens, scores, token_types) = tokens.into_iter().collect();
    let settings = Vocabulary { bos: Some(1), add_bos: true, add_space_prefix: true, ..Vocabulary::default() };
    Tokenizer::new(Vocabulary { tokens, scores, token_types, ..settings }).unwrap()
}

pub(crate) fn spell(tokenizer: &Tokenizer, ids: &[u32]) -> String {
    ids.iter().map(|&id| tokenizer.vocabulary.tokens[id as usize].as_str()).collect::<Vec<_>>().join(" ")
}

fn spelled(tokenizer: &Tokenizer, text: &str, encoding: Encoding) -> String {
    spell(tokenizer, &tokenizer.encode(text, encoding))
}

#[test]
fn bpe_merges_by_rank_within_words() {
    let tokenizer = Tokenizer::new(bpe_vocabulary()).unwrap();
    assert_eq!(spelled(&tokenizer, "hello hell aaa", Encoding::PLAIN), "hell o Ġhell Ġ aa a");
    assert_eq!(spelled(&tokenizer, "whole", Encoding::PLAIN), "w h o l e");
    let llama = Tokenizer::new(Vocabulary { pre_tokenizer: "llama-bpe".into(), ..bpe_vocabulary() }).unwrap();
    assert_eq!(spelled(&llama, "whole", Encoding::PLAIN), "whole");
}

#[test]
fn sentence_piece_merges_by_score_and_falls_back_to_bytes() {
    let tokenizer = sentence_piece();
    assert_eq!(spelled(&tokenizer, "ab abbé", Encoding::FULL), "<s> ▁ ab ▁a bb <0xC3> <0xA9>");
    assert_eq!(spelled(&tokenizer, "a<s>a", Encoding::FULL), "<s> ▁a <s> ▁a");
    assert_eq!(spelled(&tokenizer, "", Encoding::FULL), "<s>");
    assert_eq!(tokenizer.decode(&tokenizer.encode("ab é", Encoding::FULL)), " ab é");
}

#[test]
fn plain_encoding_leaves_control_spellings_as_text() {
    let tokenizer = Tokenizer::new(bpe_vocabulary()).unwrap();
    assert_eq!(spelled(&tokenizer, "<|im_end|><think>", Encoding::FULL), "<bos> <|im_end|> <think>");
    assert_eq!(spelled(&tokenizer, "<|im_end|><think>", Encoding::PLAIN), "< | i m _ e n d | > <think>");
}

#[test]
fn end_tokens_are_known_by_spelling_and_never_shown() {
    let tokenizer = Tokenizer::new(bpe_vocabulary()).unwrap();
    assert_eq!(spell(&tokenizer, tokenizer.end_ids()), "<|im_end|>");
    assert_eq!(tokenizer.decode(&tokenizer.encode("<think>\0é 🙂<|im_end|>", Encoding::FULL)), "<think>\0é 🙂");
}

#[test]
fn a_megabyte_without_a_break_is_encoded() {
    let (bpe, pieces) = (Tokenizer::new(bpe_vocabulary()).unwrap(), sentence_piece());
    let size = 1 << 20;
    assert_eq!(bpe.encode(&"a".repeat(size), Encoding::PLAIN).len(), size / 4);
    assert_eq!(bpe.encode(&(" ".repeat(size) + "x"), Encoding::PLAIN).len(), size + 1);
    assert_eq!(pieces.encode(&"b".repeat(size), Encoding::PLAIN).len(), size / 2 + 1);
}

#[test]
fn text_is_composed_where_the_file_or_its_pre_tokenizer_says_so() {
    let read = |pre_tokenizer: &str, nfc| {
        let tokenizer = Tokenizer::new(Vocabulary { pre_tokenizer: pre_tokenizer.into(), nfc, ..bpe_vocabulary() });
        let tokenizer = tokenizer.unwrap();
        tokenizer.decode(&tokenizer.encode("e\u{301} \u{2126} \u{9df}<think>\u{338}", Encoding::FULL))
    };
    let composed = "\u{e9} \u{3a9} \u{9af}\u{9bc}<think>\u{338}";
    assert_eq!([read("qwen2", None), read("qwen35", None), read("gpt-2", Some(true))], [composed; 3]);
    for kept in [read("qwen2", Some(false)), read("llama-bpe", None)] {
        assert_eq!(kept, "e\u{301} \u{2126} \u{9df}<think>\u{338}");
    }
}

/// [`bpe_vocabulary`] with more tokens of one type.
pub(crate) fn knowing(spellings: &[&str], kind: TokenType) -> Vocabulary {
    let mut vocabulary = bpe_vocabulary();
    vocabulary.tokens.extend(spellings.iter().map(|&spelling| spelling.into()));
    vocabulary.token_types.resize(vocabulary.tokens.len(), kind);
    vocabulary
}

#[test]
fn bpe_on_characters_merges_within_lines_and_falls_back_to_bytes() {
    let tokens = ["<0xC3>", "<0xA9>", "▁", "a", "b", "\n", "\n\n", "\n\n\n", "ab", "▁a", "b▁", "b\n"].map(String::from);
    let mut token_types = vec![TokenType::Byte; 2];
    token_types.resize(tokens.len(), TokenType::Normal);
    let merges = ["b \n", "b ▁", "a b", "▁ a", "\n \n"].map(String::from).into();
    let kind = TokenizerKind::LetterBpe;
    let tokenizer =
        Tokenizer::new(Vocabulary { kind, tokens: tokens.into(), token_types, merges, ..Vocabulary::default() });
    let tokenizer = tokenizer.unwrap();
    let text = "ab ab\n\n\né a\n\n\n\n";
    assert_eq!(spelled(&tokenizer, text, Encoding::PLAIN), "a b▁ ab \n\n\n <0xC3> <0xA9> ▁a \n\n \n\n");
    assert_eq!(tokenizer.decode(&tokenizer.encode(text, Encoding::PLAIN)), text);
}

#[test]
fn a_stripping_token_takes_up_the_white_space_after_it() {
    let vocabulary = bpe_vocabulary();
    let stripping = vec![vocabulary.tokens.len() as u32 - 3];
    let tokenizer = Tokenizer::new(Vocabulary { stripping, ..vocabulary }).unwrap();
    let ids = spelled(&tokenizer, "<|im_start|> \nx<|im_end|> x", Encoding::FULL);
    assert_eq!(ids, "<bos> <|im_start|> x <|im_end|> Ġ x");
}

#[test]
fn what_ends_a_reply_depends_on_the_family() {
    for (spellings, ends) in [
        (&["<|end|>", "<|user|>", "</s>"][..], "<|end|> </s>"),
        (&["<|end|>", "<|channel|>", "<|return|>", "<|call|>"], "<|return|> <|call|>"),
        (&["</s>", "<turn|>", "<|tool_response>"], "<turn|> <|tool_response>"),
        (&["</s>", "<start_of_turn>", "<end_of_turn>"], "<end_of_turn>"),
        (&["<|user|>", "<|observation|>", "<arg_key>"], "<|user|> <|observation|>"),
    ] {
        let tokenizer = Tokenizer::new(knowing(spellings, TokenType::UserDefined)).unwrap();
        assert_eq!(spell(&tokenizer, tokenizer.end_ids()), format!("<|im_end|> {ends}"));
        assert_eq!(tokenizer.decode(tokenizer.end_ids()), "");
    }
}

fn word_piece(lowercase: bool) -> Tokenizer {
    let special = ["[UNK]", "[CLS]", "[SEP]"];
    let words =
        ["▁un", "▁unaf", "af", "fable", "▁cafe", "▁Café", "s", "▁,", "▁[", "▁]", "▁sep", "▁中", "▁σ", "σ", "▁a", "a"];
    let tokens: Vec<String> = special.iter().chain(&words).chain(&["▁Co-V"]).map(|&token| token.into()).collect();
    let mut token_types = vec![TokenType::Control; special.len()];
    token_types.extend(words.map(|_| TokenType::Normal).into_iter().chain([TokenType::UserDefined]));
    let ends = Vocabulary { unk: Some(0), bos: Some(1), closing: Some(2), add_bos: true, ..Vocabulary::default() };
    let kind = TokenizerKind::WordPiece;
    Tokenizer::new(Vocabulary { kind, tokens, token_types, lowercase, strip_accents: lowercase, ..ends }).unwrap()
}

#[test]
fn word_piece_takes_the_longest_pieces_of_normalised_words() {
    let uncased = word_piece(true);
    assert_eq!(spelled(&uncased, "Unaffable,CAFÉS", Encoding::FULL), "[CLS] ▁unaf fable ▁, ▁cafe s [SEP]");
    assert_eq!(["a", "[CLS]a[SEP]"].map(|text| spell(&uncased, &uncased.encode_prompt(text))), ["[CLS] ▁a [SEP]"; 2]);
    for (text, pieces) in [
        ("unafx un", "[UNK] ▁un"),
        ("a中a\u{a0}u\u{200b}n\0", "▁a ▁中 ▁a ▁un"),
        ("ΣΣ", "▁σ σ"),
        ("[SEP]", "▁[ ▁sep ▁]"),
        ("a▁a", "[UNK]"),
        ("aCO-Va", "▁a ▁Co-V ▁a"),
    ] {
        assert_eq!(spelled(&uncased, text, Encoding::PLAIN), pieces);
    }
    assert_eq!(spelled(&word_piece(false), "Café CAFE", Encoding::PLAIN), "▁Café [UNK]");
    let count = |letters| uncased.encode(&"a".repeat(letters), Encoding::PLAIN).len();
    assert_eq!([100, 101, 1 << 20].map(count), [100, 1, 1]);
}

#[test]
fn parts_are_one_text_in_which_only_some_spell_control_tokens() {
    let tokenizer = Tokenizer::new(bpe_vocabulary()).unwrap();
    let ids = tokenizer.encode_parts(&[("<bos>he", true), ("ll<bos>", false), ("<bo", true), ("s>", false)]);
    assert_eq!(spell(&tokenizer, &ids), "<bos> hell < b o s > < b o s >");
}

fn unigram(character_map: Vec<u8>) -> Result<Tokenizer, VocabularyError> {
    let special = ["<s>", "</s>", "<unk>"].map(|spelling| (spelling.to_string(), 0.0, TokenType::Control));
    let pieces = [("▁", -2.0), ("a", -3.0), ("b", -3.0), ("▁ab", -9.0), ("▁a", -4.0), ("bb", -1.0)];
    let pieces = pieces.map(|(spelling, score)| (spelling.into(), score, TokenType::Normal));
    let (tokens, scores, token_types) = special.into_iter().chain(pieces).collect();
    let ends = Vocabulary { bos: Some(0), closing: Some(1), unk: Some(2), add_bos: true, ..Vocabulary::default() };
    Tokenizer::new(Vocabulary { kind: TokenizerKind::Unigram, tokens, scores, token_types, character_map, ..ends })
}

#[test]
fn unigram_takes_the_best_sum_of_scores_after_its_map_of_characters() {
    let plain = unigram(Vec::new()).unwrap();
    assert_eq!(spelled(&plain, " ab \n abbx中a ", Encoding::FULL), "<s> ▁a b ▁a bb <unk> a </s>");
    assert_eq!(plain.encode(&"b".repeat(1 << 18), Encoding::PLAIN).len(), (1 << 17) + 1);
    assert_eq!(plain.frame(), Frame { before: vec![0], between: vec![1, 1], after: vec![1] });

    // A trie with one key, `x`, whose leaf lies in the next unit.
    let mut units = [0u32; 128];
    units[usize::from(b'x')] = 1 << 10 | 1 << 8 | u32::from(b'x');
    units[usize::from(b'x') ^ 1] = 1 << 31;
    let map = [&512u32.to_le_bytes(), units.map(u32::to_le_bytes).as_flattened(), b"a bb\0"].concat();
    assert_eq!(spelled(&unigram(map.clone()).unwrap(), "xé", Encoding::PLAIN), "▁a ▁ bb <unk>");
    assert!(matches!(unigram(map[..100].into()), Err(VocabularyError::Damaged(_))));
}
