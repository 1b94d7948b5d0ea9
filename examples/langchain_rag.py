"""Answer a question from documents, with LangChain and one server: langchain_rag.py [BASE_URL] [QUESTION].

pip install langchain-openai numpy
powerinfer up HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2 \
    cross-encoder/ms-marco-MiniLM-L6-v2
"""

import sys
from typing import Any

import openai
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import SecretStr

NOTES = [
    "The lighthouse at Port Aldry was built in 1874, from granite that came by barge.",
    "The keeper of the lighthouse at Port Aldry is called Miriam.",
    "The ferry to Port Aldry leaves at seven every morning, except on Sundays.",
    "The bakery on the quay is known for its rye bread and cardamom buns.",
    "Seals rest on the northern rocks at low tide.",
    "The harbour master keeps the tide tables in the old customs house.",
]

base_url: str = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080/v1"
question: str = sys.argv[2] if len(sys.argv) > 2 else "What is the name of the lighthouse keeper?"
key = SecretStr("unused")

# With one model of each kind on the server, any name finds it.
chat = ChatOpenAI(model="chat", base_url=base_url, api_key=key, temperature=0, max_completion_tokens=60)
# Otherwise LangChain sends the token ids of OpenAI's own tokenizer, which mean nothing to another model.
embeddings = OpenAIEmbeddings(model="embedder", base_url=base_url, api_key=key, check_embedding_ctx_length=False)
store = InMemoryVectorStore.from_texts(NOTES, embeddings)
client = openai.OpenAI(base_url=base_url, api_key=key.get_secret_value())


def retrieve(query: str) -> dict[str, str]:
    """Embeddings find a few candidates quickly, and the reranker picks the best of those."""
    candidates = [document.page_content for document in store.similarity_search(query, k=4)]
    request = {"query": query, "documents": candidates, "top_n": 1}
    ranked = client.post("/rerank", body=request, cast_to=dict[str, Any])
    notes = "\n".join(candidates[result["index"]] for result in ranked["results"])
    print(f"Found: {notes}")
    return {"notes": notes, "question": query}


prompt = ChatPromptTemplate([("user", "{notes}\n\nAnswer from the text above. {question}")])
chain = RunnableLambda(retrieve) | prompt | chat | StrOutputParser()
print(f"Answer: {chain.invoke(question)}")
