"""The names of each family's multi-token prediction (MTP) tensors. Only the first MTP layer is used."""

from tp_engine.declarations.draft_layer import DraftModules
from tp_engine.models.common import Config


def deepseek_draft(config: Config) -> DraftModules | None:
    """Name the MTP modules, which follow the last layer.

    Their copies of the embedding and the LM head are not read.
    """
    if not getattr(config, "num_nextn_predict_layers", 1):
        return None
    layer = f"model.layers.{config.num_hidden_layers}."
    return DraftModules(
        layer=layer,
        embedding_norm=f"{layer}enorm",
        state_norm=f"{layer}hnorm",
        projection=f"{layer}eh_proj",
        output_norm=f"{layer}shared_head.norm",
        tensors=layer.replace(".", r"\.") + r"(?!embed_tokens|shared_head\.head).*",
    )


def qwen_draft(config: Config) -> DraftModules | None:
    if not getattr(config, "mtp_num_hidden_layers", 1):
        return None
    return DraftModules(
        layer="mtp.layers.0.",
        embedding_norm="mtp.pre_fc_norm_embedding",
        state_norm="mtp.pre_fc_norm_hidden",
        projection="mtp.fc",
        output_norm="mtp.norm",
        tensors=r"mtp\.(layers\.0\.|pre_fc_norm_|fc\.|norm\.).*",
    )
